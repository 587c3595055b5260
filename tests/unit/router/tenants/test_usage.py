"""Limits on requests and tokens, on a clock that the test moves."""

from types import SimpleNamespace

import pytest

from baton.protocol.errors import unavailable
from baton.router.errors import CLIENT_LEFT
from baton.router.metrics import Metrics
from baton.router.record import Record
from baton.router.tenants.tenant import Tenant
from baton.router.tenants.usage import Usage


class Limited:
    def __init__(self, **limits):
        self.now = 0
        self.tenant = Tenant("id", "alice", **limits)
        self.usage = Usage(lambda: self.now)
        self.metrics = Metrics(SimpleNamespace())
        self.metrics.usage["alice"] = self.usage

    def wait(self):
        """Ask to be admitted, and return the Retry-After, or 0."""
        refusal = self.usage.admit(self.tenant)
        return refusal.retry_after if refusal else 0

    def submit(self, prompt_tokens):
        assert not self.wait()
        record = Record("id", "/v1/completions", self.metrics, self.tenant)
        record.on_submit(prompt_tokens)
        return record


def test_retry_after_is_the_first_second_with_room_and_refusals_cost_nothing():
    limited = Limited(requests_per_minute=2)
    limited.now = 3600
    assert [limited.wait() for _ in range(4)] == [0, 0, 30, 30]
    limited.now += 29
    assert limited.wait() == 1
    limited.now += 1
    assert [limited.wait(), limited.wait()] == [0, 30]


def test_the_limit_with_the_longer_wait_is_named():
    limited = Limited(requests_per_minute=1, tokens_per_minute=60)
    limited.submit(600)
    failure, seconds = limited.usage.admit(limited.tenant)
    assert "60 tokens a minute" in failure.message and seconds == 541


def test_many_long_requests_at_once_leave_a_debt_that_counts_while_they_run():
    limited = Limited(tokens_per_minute=60)
    records = [limited.submit(1) for _ in range(10)]
    for record in records:
        record.on_prompt(1, 0)
        record.completion_tokens = 99
    assert limited.wait() == 941
    for record in records:
        record.close()
    limited.now += 940
    assert limited.wait() == 1
    limited.now += 1
    assert (limited.wait(), limited.usage.generation_tokens) == (0, 990)


@pytest.mark.parametrize(("failure", "wait"), [(CLIENT_LEFT, 41), (unavailable(""), 0)])
def test_a_prompt_that_got_no_token_is_paid_for_only_if_its_client_hung_up(failure, wait):
    limited = Limited(tokens_per_minute=60)
    record = limited.submit(100)
    record.failure = failure
    record.close()
    assert limited.wait() == wait


def test_usage_outlasts_a_change_of_the_file_unless_its_name_is_gone():
    limited = Limited()
    limited.metrics.set_tenants(["alice", "bob"])
    assert limited.metrics.usage["alice"] is limited.usage
    limited.metrics.set_tenants(["bob"])
    assert list(limited.metrics.usage) == ["bob"]


def test_a_prompt_that_moves_to_another_version_is_paid_for_once():
    limited = Limited(tokens_per_minute=60)
    limited.submit(100).on_submit(101)
    assert limited.wait() == 42
