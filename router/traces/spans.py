"""A request's spans, made from its record once it has ended, so that tokens pay nothing for them.

Workers report durations, which are laid back from when their first token reached the router. So no
two clocks need agree, and a worker that was killed still has its spans.
"""

import logging
import threading
import time
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from baton.protocol.messages import LOCAL
from baton.protocol.timeline import Timeline
from baton.router.journey import Leg
from baton.router.record import Record

_MOST_STAGES = 128
"""A request may have hundreds of choices, whose spans would hold up the event loop."""
_FLUSH_SECONDS = 1.0

Attributes = dict[str, str | int | float | list[str]]


class _Stage(NamedTuple):
    name: str
    start: float
    end: float
    attributes: Attributes


class Tracer:
    def __init__(self, provider: TracerProvider) -> None:
        self._provider = provider
        self._tracer = provider.get_tracer("baton")
        # The SDK would log a caller's bad `tracestate` word for word.
        logging.getLogger("opentelemetry.trace.span").disabled = True

    def trace(self, record: Record, headers: Mapping[str, str]) -> None:
        now, epoch = time.monotonic(), time.time_ns()

        def nanoseconds(moment: float) -> int:
            return epoch - int(1e9 * (now - max(moment, record.arrived)))

        operation = "text_completion" if record.route == "/v1/completions" else "chat"
        request = self._tracer.start_span(
            f"{operation} {record.model}".strip(),
            TraceContextTextMapPropagator().extract(headers),
            SpanKind.SERVER,
            {"gen_ai.operation.name": operation, **_attributes(record)},
            start_time=nanoseconds(record.arrived),
        )
        if record.failure and record.failure.status >= 500:
            request.set_status(StatusCode.ERROR)  # A failure's message may quote the request.
        within = set_span_in_context(request)
        # If there are too many, the first choices are the ones that are kept whole.
        legs = sorted(record.journey.legs, key=lambda leg: leg.choice)
        stages = (stage for leg in legs for stage in _stages(leg))
        for stage in islice(stages, _MOST_STAGES if request.is_recording() else 0):
            span = self._tracer.start_span(
                stage.name, within, attributes=stage.attributes, start_time=nanoseconds(stage.start)
            )
            if "error.type" in stage.attributes:
                span.set_status(StatusCode.ERROR)
            span.end(nanoseconds(stage.end))
        request.end(epoch)

    def flush(self) -> None:
        """Send what is left. The SDK would wait long for a dead collector, so a thread does it."""
        flushing = threading.Thread(target=self._provider.force_flush, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_SECONDS)


def _attributes(record: Record) -> Attributes:
    attributes: Attributes = {
        "gen_ai.provider.name": "baton",
        "http.route": record.route,
        "baton.request.id": record.id,
    }
    if record.model:
        attributes |= {"gen_ai.request.model": record.model, "gen_ai.response.model": record.model}
    if record.tenant.name:
        attributes["baton.tenant"] = record.tenant.name
    if record.failure:
        attributes["error.type"] = record.failure.reason
    if legs := record.journey.legs:
        attributes |= {
            "gen_ai.usage.input_tokens": record.prompt_tokens,
            "gen_ai.usage.cache_read.input_tokens": record.cached_tokens,
            "gen_ai.usage.output_tokens": record.completion_tokens,
            "gen_ai.response.finish_reasons": record.journey.finish_reasons,
            "gen_ai.response.time_to_first_chunk": legs[0].first_at - record.arrived,
        }
    return attributes


def _stages(leg: Leg) -> Iterator[_Stage]:
    timeline = leg.first.timeline or Timeline()
    start = leg.first_at - timeline.total
    begun = start + timeline.queue + timeline.page_wait
    on_worker: Attributes = {"baton.worker": leg.worker, "baton.choice": leg.choice}
    if move := leg.move:
        attributes: Attributes = {
            "baton.from": move.origin,
            "baton.after_tokens": move.after_tokens,
        }
        # The client's pause began with the last token of the worker that was left.
        paused = leg.previous.last_at if leg.previous else 0.0
        yield _Stage(move.kind, paused, leg.first_at, on_worker | attributes)
    yield _Stage("queue", start, begun, on_worker)
    if timeline.prefill:
        computer = leg.worker if leg.first.prefill in (None, LOCAL) else str(leg.first.prefill)
        yield _Stage(
            "prefill", begun, begun + timeline.prefill, on_worker | {"baton.worker": computer}
        )
    for transfer in leg.first.transfers:
        source = on_worker | {"baton.source": transfer.source}
        if transfer.has_failed:
            source["error.type"] = "transfer_failed"
        yield _Stage("transfer", start + transfer.start, start + transfer.end, source)
    tokens = on_worker | {"baton.tokens": leg.tokens}
    yield _Stage("decode", leg.first_at - timeline.first_step, leg.last_at, tokens)
