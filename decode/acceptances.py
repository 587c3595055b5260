"""Telling routers which waiting requests will not be refused."""

from functools import partial

from baton.decode.grammars import NewGuide
from baton.decode.job import DecodeJob
from baton.engine.sampling.guide import Guide
from baton.protocol.errors import Failure, invalid
from baton.protocol.ledger import GRAMMARS


class Acceptances:
    """Owns the streamed jobs that have passed the door, until their routers know it.

    A router keeps a waiting stream alive, and for that it must send the status code 200. It does so
    only once the request is accepted. Two refusals can follow the door, so acceptance waits for
    them: that of a grammar which fails on this model's tokenizer, and that of a request which needs
    quarantined pages.
    """

    def __init__(self) -> None:
        self._pending: dict[DecodeJob, Guide | None] = {}
        """Each job has the guide that tries its grammar, if it is to try one."""

    def add(self, jobs: list[DecodeJob], grammars: dict[str, NewGuide]) -> None:
        """Take one submission's jobs, and its grammars by their source."""
        # One job tries a grammar for all, since a router waits until each of them is accepted.
        untried = dict(grammars)
        for job in jobs:
            source = job.sequence.sampling.grammar
            new_guide = None if source is None else untried.pop(source, None)
            # The job's own guide cannot be asked for a mask, since the step thread drives it.
            self._pending[job] = new_guide(()) if new_guide else None
            job.sequence.account.enter(GRAMMARS, 0, partial(self._drop, job))

    def verdicts(self) -> list[tuple[DecodeJob, Failure | None]]:
        """Take out the jobs that can now be judged. Those with no failure are accepted."""
        verdicts = []
        for job, trial in list(self._pending.items()):
            if job.reported or job.sequence.account.closed:
                self._drop(job)
                continue
            is_compiling = trial is not None and trial.mask(patience=0) is None
            if is_compiling or job.sequence.on_hold:
                continue
            verdicts.append((job, grammar_failure(trial)))
            self._drop(job)
        return verdicts

    def _drop(self, job: DecodeJob) -> None:
        trial = self._pending.pop(job, None)
        if trial is not None:
            trial.release()


def grammar_failure(guide: Guide | None) -> Failure | None:
    if guide is None or not guide.error:
        return None
    return invalid(f"The grammar cannot be followed: {guide.error}", code="invalid_grammar")
