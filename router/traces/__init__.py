"""OpenTelemetry traces. This package is imported only if they are asked for."""
