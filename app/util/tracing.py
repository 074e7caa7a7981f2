"""OpenTelemetry traces.

The Ingress starts a request's trace, and passes its `traceparent` on to the other stages. That is
empty when tracing is off or the request was not sampled, and `span` then does nothing.

The standard `OTEL_*` variables configure the SDK. A span never holds a prompt, a reply, a key, or
an error's message, which may quote the request.
"""

import os
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider

Attributes = Mapping[str, str | int | float | bool | list[str]]


class Span:
    """A span that records nothing. Use it in a `with` block."""

    traceparent = ""  # what a child span takes as its parent

    def __bool__(self) -> bool:
        """Whether the span is recorded, and so whether to gather its attributes."""
        return bool(self.traceparent)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        pass

    def set(self, attributes: Attributes) -> None:
        pass

    def fail(self, error_type: str) -> None:
        pass


class _RecordedSpan(Span):
    def __init__(self, recorded: "trace.Span") -> None:
        self._span = recorded
        ids = recorded.get_span_context()
        self.traceparent = f"00-{ids.trace_id:032x}-{ids.span_id:016x}-{ids.trace_flags:02x}"

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):  # a cancellation is not an error
            self.fail(str(getattr(error, "code", None) or type(error).__name__))
        self._span.end()

    def set(self, attributes: Attributes) -> None:
        self._span.set_attributes(attributes)

    def fail(self, error_type: str) -> None:
        from opentelemetry.trace import StatusCode

        self._span.set_attribute("error.type", error_type)
        self._span.set_status(StatusCode.ERROR)


NO_SPAN = Span()


def span(stage: str, traceparent: str) -> Span:
    """One stage's part in a request, such as `span("Parser", context.traceparent)`."""
    return _start(stage, stage, {"traceparent": traceparent}) if traceparent else NO_SPAN


def request_span(name: str, headers: Mapping[bytes, bytes]) -> Span:
    """The span of a whole request. It joins the caller's trace, if the headers name one."""
    if not start_exporter():
        return NO_SPAN
    names = ("traceparent", "tracestate")
    carrier = {name: headers.get(name.encode(), b"").decode("latin-1") for name in names}
    return _start(name, "Ingress", carrier)


@cache
def start_exporter() -> "TracerProvider | None":
    """Starts this process's exporter, if a collector is configured. A replica calls it at startup,
    so that its first request does not wait for the imports.

    The provider is not made the global one, which Serve's own tracing may want to set.
    """
    if not _exporter_variable("ENDPOINT") or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
        return None
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

    exporter: SpanExporter
    if _exporter_variable("PROTOCOL") == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        exporter = over_grpc.OTLPSpanExporter()
    else:
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        exporter = over_http.OTLPSpanExporter()
    service = {"service.name": os.environ.get("OTEL_SERVICE_NAME") or "kimi-serve"}
    provider = TracerProvider(resource=Resource.create(service))
    provider.add_span_processor(BatchSpanProcessor(exporter))
    return provider


def _exporter_variable(name: str) -> str | None:
    get = os.environ.get
    return get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or get(f"OTEL_EXPORTER_OTLP_{name}")


def _start(name: str, stage: str, carrier: dict[str, str]) -> Span:
    if (provider := start_exporter()) is None:
        return NO_SPAN
    from opentelemetry.trace import SpanKind
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    started = provider.get_tracer("kimi-serve").start_span(
        name,
        context=TraceContextTextMapPropagator().extract(carrier),
        kind=SpanKind.SERVER,
        attributes={"kimi.stage": stage},
    )
    return _RecordedSpan(started) if started.is_recording() else NO_SPAN
