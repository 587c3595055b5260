"""Traces, as OpenTelemetry's own collector service and messages receive them on loopback."""

import os
import socket
from functools import partial

import pytest

from baton.protocol.errors import StartupError
from baton.router.traces import start_tracer
from tests.support.api import wait_for
from tests.support.checkpoints import random_prompt
from tests.support.collectors import over_grpc, over_http, spans_in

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
        with router.api.stream(random_prompt(100), max_tokens=400) as stream:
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
        "gen_ai.usage.output_tokens": 400,
        "gen_ai.operation.name": "text_completion",
    }
    assert attributes(request).items() >= usage.items()
    (move,) = [attributes(span) for span in stages if span.name == kind]
    tokens = {
        each["baton.worker"]: each["baton.tokens"]
        for each in (attributes(span) for span in stages if span.name == "decode")
    }
    sources = [attributes(span)["baton.source"] for span in stages if span.name == "transfer"]
    assert sources == ["hand-off", "hand-off" if kind == "failover" else "migration"]
    assert move["baton.from"] == first
    assert tokens == {first: move["baton.after_tokens"], move["baton.worker"]: 400 - move["baton.after_tokens"]}
    assert f'decode="{",".join(tokens)}" ' in router.log and f'decode_tokens="{tokens[first]},' in router.log


def test_no_text_of_a_callers_reaches_a_span_or_the_log(roles):
    exports = []
    with over_http(exports) as endpoint:
        variables = partial(set_variables, OTEL_PROPAGATORS="b3")
        router = roles.router(
            roles.worker("decode-0"), key=KEY, api_key=KEY, otlp_traces_endpoint=endpoint, fault=variables
        )
        headers = {"traceparent": f"00-{TRACE}-{CALLER}-01", "tracestate": "a secret", "baggage": "a secret"}
        for fields, status in (({}, 200), ({"model": "a secret"}, 404), ({"temperature": "a secret"}, 400)):
            assert router.api.post("a secret", headers, **fields).status_code == status
        router.signal(2)
        wait_for(lambda: exports, "the spans")
    assert sum(span.parent_span_id.hex() == CALLER for span in spans_in(exports)) == 3
    assert "secret" not in str(exports) + router.log


def set_variables(**variables):
    os.environ.update(variables)


def test_a_collector_that_never_answers_holds_up_neither_requests_nor_a_stop(roles):
    # An export begins at once and lasts a day, so whatever waited for one would fail this test.
    variables = partial(set_variables, OTEL_BSP_SCHEDULE_DELAY="1", OTEL_EXPORTER_OTLP_TIMEOUT="86400")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}"
        router = roles.router(roles.worker("decode-0"), otlp_traces_endpoint=endpoint, fault=variables)
        router.api.complete(random_prompt(10))
        with silent.accept()[0]:
            assert all(len(router.api.complete(random_prompt(10)).ids) == 8 for _ in range(3))
            router.signal(2)
            assert router.exit_code() == 0


def test_a_platforms_variables_never_keep_the_router_from_starting(monkeypatch, caplog):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:1")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")
    assert start_tracer(None) is None and "no traces are sent" in caplog.text
    with pytest.raises(StartupError, match="must be grpc or http/protobuf"):
        start_tracer("http://127.0.0.1:1")
    monkeypatch.delenv("OTEL_EXPORTER_OTLP_PROTOCOL")
    assert start_tracer(None)
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "none")
    assert start_tracer(None) is None
