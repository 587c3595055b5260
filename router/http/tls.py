"""The router's certificate."""

import ssl

from baton.protocol.errors import StartupError
from baton.router.settings import RouterSettings


def server_context(settings: RouterSettings) -> ssl.SSLContext | None:
    """Return None for plain HTTP. Raise if the files are of no use."""
    certificate, key = settings.ssl_certfile, settings.ssl_keyfile
    if certificate is None:
        if key is not None:
            raise StartupError("--ssl-keyfile needs --ssl-certfile")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.set_alpn_protocols(["http/1.1"])
    try:
        context.load_cert_chain(certificate, key, password=_no_password)
    except OSError as error:
        cause = getattr(error, "reason", None) or error.strerror
        raise StartupError(
            f"--ssl-certfile and --ssl-keyfile must be a PEM certificate and its key ({cause})"
        ) from None
    return context


def _no_password() -> str:
    """Without this, OpenSSL would wait for one at the terminal."""
    raise StartupError("the key of --ssl-keyfile is encrypted; decrypt it with `openssl pkey`")
