"""Traces, as OpenTelemetry's own collector service and messages receive them on loopback."""

import pytest

from tests.support.api import wait_for
from tests.support.checkpoints import random_prompt
from tests.support.collectors import over_grpc, over_http, spans_in
from tests.support.roles import free_port

pytestmark = pytest.mark.slow

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
KEY = "a-secret-key"


def attributes(span):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}


@pytest.mark.parametrize(
    ("collector", "kind"), [(over_http, "failover"), (over_grpc, "failover"), (over_http, "migration")]
)
def test_a_request_that_moves_is_one_trace_under_its_callers(roles, collector, kind):
    exports = []
    workers = {name: roles.worker(name, step_seconds=0.01) for name in ("prefill-0", "decode-0", "decode-1")}
    with collector(exports) as endpoint:
        router = roles.router(*workers.values(), key=KEY, api_key=KEY, otlp_traces_endpoint=endpoint)
        router.api.http.headers["traceparent"] = f"00-{TRACE}-{CALLER}-01"
        with router.api.stream(random_prompt(100), max_tokens=200) as stream:
            first = stream.read(20).headers["x-baton-decode"]
            workers[first].signal(9 if kind == "failover" else 15)
            stream.read()
        router.signal(2)  # Stopping sends what is left.
        wait_for(lambda: exports, "the spans")
    spans = spans_in(exports)
    (request,) = [span for span in spans if span.parent_span_id.hex() == CALLER]
    stages = [span for span in spans if span is not request]
    assert {span.trace_id.hex() for span in spans} == {TRACE}
    assert {span.parent_span_id for span in stages} == {request.span_id}
    assert {span.name for span in stages} == {"queue", "prefill", "transfer", "decode", kind}
    for span in stages:
        assert (
            request.start_time_unix_nano
            <= span.start_time_unix_nano
            <= span.end_time_unix_nano
            <= request.end_time_unix_nano
        )
    usage = {
        "gen_ai.usage.input_tokens": 100,
        "gen_ai.usage.output_tokens": 200,
        "gen_ai.operation.name": "text_completion",
    }
    assert attributes(request).items() >= usage.items()
    (move,) = [attributes(span) for span in stages if span.name == kind]
    tokens = {
        each["baton.worker"]: each["baton.tokens"]
        for each in (attributes(span) for span in stages if span.name == "decode")
    }
    assert tokens == {first: move["baton.after_tokens"], move["baton.to"]: 200 - move["baton.after_tokens"]}
    assert f"decode={','.join(tokens)} " in router.log and f'decode_tokens="{tokens[first]},' in router.log
    assert KEY not in str(exports)


def test_a_dead_collector_holds_up_neither_requests_nor_a_stop(roles):
    router = roles.router(roles.worker("decode-0"), otlp_traces_endpoint=f"http://127.0.0.1:{free_port()}")
    assert all(len(router.api.complete(random_prompt(10)).ids) == 8 for _ in range(3))
    router.signal(2)
    assert router.exit_code() == 0 and "Traceback" not in router.log
