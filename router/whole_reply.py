"""Collecting a reply that is not streamed, in little memory and within the budget."""

from itertools import groupby

from msgspec.structs import replace

from baton.router.budget import Claim
from baton.router.job import Job
from baton.router.reply import Delta, join_parsed

_RUN_TOKENS = 32

# These cover what is kept, and what is made of it when the reply is written.
_BYTES_PER_TOKEN = 16
_BYTES_PER_CHARACTER = 16
_BYTES_PER_DELTA = 512
_BYTES_PER_LOGPROB = 640


class WholeReply:
    """Owns each choice's deltas. Unless the reply lists its tokens, it joins runs of plain text."""

    def __init__(self, job: Job, claim: Claim) -> None:
        choices = len(job.prompts) * job.body.n
        self.choices: list[list[Delta]] = [[] for _ in range(choices)]
        self._claim = claim
        self._unjoined = [0] * choices
        lists_ids = getattr(job.body, "return_token_ids", False)
        self._joins = job.logprobs is None and not lists_ids
        logprobs = 0 if job.logprobs is None else 1 + job.logprobs
        self._token_bytes = _BYTES_PER_TOKEN + _BYTES_PER_LOGPROB * logprobs
        if self._joins:
            claim.take(choices * _RUN_TOKENS * _BYTES_PER_DELTA)  # Each last run is not yet joined.
        if job.score_prompts:
            claim.take(job.prompt_tokens * job.body.n * self._token_bytes)
        elif lists_ids:
            claim.take(job.prompt_tokens * job.body.n * _BYTES_PER_TOKEN)

    def add(self, batch: list[Delta]) -> None:
        """Keep the deltas, or raise `ApiError` if the budget has no room for them."""
        size = 0
        for delta in batch:
            self.choices[delta.index].append(delta)
            parsed = delta.parsed
            characters = len(parsed.text) + len(parsed.reasoning)
            characters += sum(len(piece.arguments) for piece in parsed.calls)
            size += self._token_bytes + _BYTES_PER_CHARACTER * characters
            if not self._joins or parsed.calls:
                size += _BYTES_PER_DELTA
            if self._joins:
                self._join_if_due(delta.index)
        self._claim.take(size)

    def _join_if_due(self, index: int) -> None:
        self._unjoined[index] += 1
        if self._unjoined[index] < _RUN_TOKENS:
            return
        self._unjoined[index] = 0
        deltas = self.choices[index]
        joined: list[Delta] = []
        for kind, group in groupby(deltas[-_RUN_TOKENS:], _kind):
            run = list(group)
            if kind is None:
                joined += run
            else:
                joined.append(replace(run[0], parsed=join_parsed(run), tokens=len(run)))
        deltas[-_RUN_TOKENS:] = joined


def _kind(delta: Delta) -> bool | None:
    """Say whether a delta is only reasoning or only content. If it is more, return None."""
    parsed = delta.parsed
    if delta.first or delta.finish_reason or parsed.calls or parsed.finished_calls:
        return None
    other = parsed.text if delta.is_reasoning else parsed.reasoning
    return None if other else delta.is_reasoning
