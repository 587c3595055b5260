"""The loop around a role. Steps run on a thread of their own, so heartbeats, aborts and pages flow during them."""

import asyncio
import logging
import signal
import threading
from collections.abc import Callable
from queue import SimpleQueue

from engine.cores import CoreShare
from engine.scheduler import Step
from protocol.messages import Status
from protocol.requests import Token
from transport.clock import TICK_SECONDS
from transport.zmq_network import ZmqNetwork
from worker.role import Role

log = logging.getLogger(__name__)

_GIVE_UP_AFTER_TIMEOUTS = 3

RunStep = Callable[[Step], list[Token | None]]
Report = Callable[[Status], None]


class WorkerLoop:
    def __init__(
        self, role: Role, network: ZmqNetwork, run_step: RunStep, cores: CoreShare, report: Report | None
    ) -> None:
        self._report = report
        self._role = role
        self._network = network
        self._run_step = run_step
        self._cores = cores
        self._steps: SimpleQueue[Step] = SimpleQueue()
        self._loop = asyncio.get_running_loop()
        self._exit_code: asyncio.Future[int] = self._loop.create_future()

    async def run(self) -> int:
        # After an unforeseen error nothing vouches for the pages. Dying is safe: requests fail over.
        self._loop.set_exception_handler(lambda _, context: self._crash(context.get("exception")))
        self._loop.add_signal_handler(signal.SIGTERM, self._role.drain)
        self._loop.add_signal_handler(signal.SIGINT, self._exit, 0)
        self._network.after_reading = self._advance
        threading.Thread(target=self._compute, name="steps", daemon=True).start()
        while not self._exit_code.done():
            self._network.tick()
            self._role.tick()
            self._advance()
            if self._report:
                self._report(self._role.status())
            if self._role.drained:
                self._exit(0)
            if self._role.step_age > _GIVE_UP_AFTER_TIMEOUTS * self._role.profile.step_timeout:
                log.error("a step has run for %.0f s; exiting so as to be restarted", self._role.step_age)
                self._exit(1)
            await asyncio.wait([self._exit_code], timeout=TICK_SECONDS)
        self._cores.set_busy(False)
        self._network.close()
        return self._exit_code.result()

    def _advance(self) -> None:
        if not self._exit_code.done():
            self._role.advance(self._start)
            self._cores.set_busy(self._role.stepping)

    def _start(self, step: Step) -> None:
        self._cores.set_busy(True)
        self._steps.put(step)

    def _compute(self) -> None:
        try:
            while True:
                step = self._steps.get()
                self._loop.call_soon_threadsafe(self._complete, step, self._run_step(step))
        except Exception as error:
            self._loop.call_soon_threadsafe(self._crash, error)

    def _complete(self, step: Step, tokens: list[Token | None]) -> None:
        self._role.complete(step, tokens)
        self._advance()

    def _crash(self, error: BaseException | None) -> None:
        log.error("exiting after an unexpected error", exc_info=error)
        self._exit(1)

    def _exit(self, code: int) -> None:
        if not self._exit_code.done():
            self._exit_code.set_result(code)
