"""The page at /. Its content security policy lets it run only itself, and call only this router."""

import base64
import hashlib
from functools import cache
from pathlib import Path

from starlette.responses import HTMLResponse, Response

_SCRIPTS = ("common.js", "cluster.js", "timeline.js", "chat.js")


def page_response() -> Response:
    html, policy = _page()
    headers = {"content-security-policy": policy, "cache-control": "no-cache"}
    return HTMLResponse(html, headers=headers)


@cache
def _page() -> tuple[str, str]:
    def read(name: str) -> str:
        return Path(__file__).with_name(name).read_text("utf-8")

    # All of it goes in one reply, so that no other path need be open without a key.
    own = {"style": read("page.css"), "script": "".join(map(read, _SCRIPTS))}
    html = read("index.html")
    for tag, content in own.items():
        html = html.replace(f"<{tag}></{tag}>", f"<{tag}>{content}</{tag}>")

    def only_own(tag: str) -> str:
        digest = hashlib.sha256(own[tag].encode()).digest()
        return f"{tag}-src 'sha256-{base64.b64encode(digest).decode()}'"

    policy = [
        "default-src 'none'",
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        only_own("script"),
        only_own("style"),
        "connect-src 'self'",
        "img-src data:",
    ]
    return html, "; ".join(policy)
