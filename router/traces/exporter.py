"""Setting up the SDK. It reads the usual OTEL_* variables itself, and exports on its own thread."""

import os
from urllib.parse import urlsplit

from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from baton.protocol.errors import StartupError

_GRPC_PORT = ":4317"


def span_provider(endpoint: str | None) -> TracerProvider:
    """With no `endpoint`, the exporter takes OTEL_EXPORTER_OTLP_ENDPOINT."""
    resource = Resource.create()
    if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
        resource = resource.merge(Resource({SERVICE_NAME: "baton"}))
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
    return provider


def _exporter(endpoint: str | None) -> SpanExporter:
    protocol = _protocol(endpoint or os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"])
    # vLLM's docs write grpc://HOST:PORT, and SGLang's HOST:PORT. Both mean no TLS.
    if endpoint and not endpoint.startswith(("http://", "https://")):
        endpoint = f"http://{endpoint.rpartition('://')[2]}"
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


def _protocol(endpoint: str) -> str:
    """The variables decide. Without them, an address that looks like gRPC's is, as in vLLM."""
    for variable in ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"):
        if protocol := os.environ.get(variable):
            return protocol
    is_http = endpoint.startswith("http") or ":4318" in endpoint
    return "http/protobuf" if is_http and not endpoint.rstrip("/").endswith(_GRPC_PORT) else "grpc"
