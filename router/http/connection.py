"""One client's HTTP/1.1 connection."""

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class Connection(HttpToolsProtocol):
    """uvicorn's protocol, but an offer to upgrade is declined and its request served as usual.

    Java's client offers `Upgrade: h2c` on plain HTTP. The parser takes all that follows such a head
    for the other protocol, so the body would be lost. Here, the head is parsed again without the
    offer, and the body after it.
    """

    _plain_head = b""
    """The head that has just offered an upgrade, without that offer."""

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        try:
            while data:
                data = self._parse(data)
        except HttpParserError:
            self.send_400_response("Invalid HTTP request received.")

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade() and self.parser.get_method() != b"CONNECT":
            self._plain_head = self._head_without_upgrade()
        else:
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self._plain_head:
            super().on_message_complete()

    def _parse(self, data: bytes) -> bytes:
        """Feed the parser, and return what must be parsed again."""
        try:
            self.parser.feed_data(data)
        except HttpParserUpgrade as upgrade:
            head, self._plain_head = self._plain_head, b""
            end_of_head: int = upgrade.args[0]
            # After `Connection: close`, the old parser would take no more.
            self.parser = HttpRequestParser(self)
            return head + data[end_of_head:]
        return b""

    def _head_without_upgrade(self) -> bytes:
        version = self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join(lines) + b"\r\n\r\n"
