"""OpenTelemetry traces. The SDK is imported only if they are asked for."""

import logging
import os
from typing import TYPE_CHECKING

from baton.protocol.errors import StartupError

if TYPE_CHECKING:
    from baton.router.traces.spans import Tracer

log = logging.getLogger(__name__)


def start_tracer(endpoint: str | None) -> "Tracer | None":
    """Return None unless `endpoint`, or else OpenTelemetry's variables, name a collector."""
    address = endpoint or _address_in_environment()
    if not address:
        return None

    from baton.router.traces.exporter import span_provider
    from baton.router.traces.spans import Tracer

    try:
        return Tracer(span_provider(address, is_from_flag=bool(endpoint)))
    except StartupError as error:
        if endpoint:
            raise
        # A platform may set these variables for every container, which must still start.
        log.warning("no traces are sent: %s", error)
        return None


def _address_in_environment() -> str | None:
    variables = os.environ
    if "otlp" not in (variables.get("OTEL_TRACES_EXPORTER") or "otlp"):
        return None
    own = variables.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    return own or variables.get("OTEL_EXPORTER_OTLP_ENDPOINT")
