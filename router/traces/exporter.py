"""Setting up the SDK. It reads the usual OTEL_* variables itself, and exports on its own thread."""

import os
from urllib.parse import urlsplit

from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from baton.protocol.errors import StartupError

_SCHEMES = {"": "http", "grpc": "http", "grpcs": "https"}
"""vLLM's docs write grpc://HOST:PORT, and SGLang's HOST:PORT. Both mean no TLS."""


def span_provider(address: str, is_from_flag: bool) -> TracerProvider:
    """An address that is from a variable is left to the SDK, which has its own rules for those."""
    resource = Resource.create()
    if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
        resource = resource.merge(Resource({SERVICE_NAME: "baton"}))
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    exporter = _exporter(_protocol(address), _as_url(address) if is_from_flag else None)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    return provider


def _as_url(address: str) -> str:
    scheme, _, rest = address.rpartition("://")
    return f"{_SCHEMES.get(scheme, scheme)}://{rest}"


def _exporter(protocol: str, endpoint: str | None) -> SpanExporter:
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        if endpoint and urlsplit(endpoint).path in ("", "/"):
            endpoint = f"{endpoint.rstrip('/')}/v1/traces"
        return over_http.OTLPSpanExporter(endpoint)
    if protocol != "grpc":
        raise StartupError(f"the OTLP protocol must be grpc or http/protobuf, not {protocol!r}")
    try:
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc
    except ImportError:
        raise StartupError(
            "traces over gRPC need Baton's otlp-grpc extra; install it, "
            "or use the collector's HTTP port, as in http://HOST:4318"
        ) from None
    return over_grpc.OTLPSpanExporter(endpoint)


def _protocol(address: str) -> str:
    """The variables decide. Without them, the address's usual port does, and else its scheme."""
    for variable in ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"):
        if protocol := os.environ.get(variable):
            return protocol
    host = urlsplit(_as_url(address)).netloc
    is_http = address.startswith(("http://", "https://")) or host.endswith(":4318")
    return "http/protobuf" if is_http and not host.endswith(":4317") else "grpc"
