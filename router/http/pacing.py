"""Reading large uploads in turns, so that hundreds of them do not pause every stream."""

import asyncio
from collections import OrderedDict

from uvicorn.protocols.http.flow_control import FlowControl


class Pacer:
    """Owns the line of paused connections, and lets one read again at each turn of the loop."""

    def __init__(self) -> None:
        self._line: OrderedDict[PacedFlow, None] = OrderedDict()
        self._is_running = False

    def join(self, flow: "PacedFlow") -> None:
        self._line[flow] = None
        if not self._is_running:
            self._is_running = True
            asyncio.get_running_loop().call_soon(self._take_turn)

    def leave(self, flow: "PacedFlow") -> None:
        self._line.pop(flow, None)

    def _take_turn(self) -> None:
        self._is_running = bool(self._line)
        if self._line:
            asyncio.get_running_loop().call_soon(self._take_turn)
            flow, _ = self._line.popitem(last=False)
            flow.read_now()


class PacedFlow(FlowControl):
    """uvicorn's flow control, but a paused connection waits for its turn to read again."""

    def __init__(self, transport: asyncio.Transport, pacer: Pacer) -> None:
        super().__init__(transport)
        self._pacer = pacer

    def pause_reading(self) -> None:
        self._pacer.leave(self)
        super().pause_reading()

    def resume_reading(self) -> None:
        if self.read_paused:
            self._pacer.join(self)

    def give_way(self) -> None:
        """Read no more until the others have had their turn."""
        if not self.read_paused:
            self.pause_reading()
            self.resume_reading()

    def read_now(self) -> None:
        if not self._transport.is_closing():
            super().resume_reading()
