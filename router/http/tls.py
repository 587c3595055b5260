"""The router's certificate, and what a connection with TLS needs beyond a plain one."""

import ssl

from starlette.types import Message, Send

from baton.protocol.errors import StartupError
from baton.router.settings import RouterSettings

LAST_WORDS_SECONDS = 0.1
"""A dismissed client has this long. TLS would keep its file for 30 s, waiting for a goodbye."""
_PIECE_BYTES = 1 << 18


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


def in_pieces(send: Send) -> Send:
    """TLS takes any one write whole, so only a later one would notice that the client is slow."""

    async def send_pieces(message: Message) -> None:
        body = message.get("body", b"")
        last = max(0, len(body) - _PIECE_BYTES)
        for start in range(0, last, _PIECE_BYTES):
            piece = body[start : min(start + _PIECE_BYTES, last)]
            await send({**message, "body": piece, "more_body": True})
        await send({**message, "body": body[last:]} if last else message)

    return send_pieces


def _no_password() -> str:
    """Without this, OpenSSL would wait for one at the terminal."""
    raise StartupError("the key of --ssl-keyfile is encrypted; decrypt it with `openssl pkey`")
