"""OpenTelemetry traces.

The Ingress starts a request's trace, and passes its `traceparent` on to the other stages. That is
empty when tracing is off or the request was not sampled, and `span` then does nothing.

The standard `OTEL_*` variables configure the SDK. A span never holds a prompt, a reply, a key, or
an error's message, which may quote the request.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import TYPE_CHECKING

from opentelemetry.trace import INVALID_SPAN, Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

Attributes = Mapping[str, str | int | float | bool | list[str]]
NO_SPAN: AbstractContextManager[Span] = nullcontext(INVALID_SPAN)
_PROPAGATOR = TraceContextTextMapPropagator()


def span(stage: str, traceparent: str) -> AbstractContextManager[Span]:
    """One stage's part in a request, such as `span("Parser", context.traceparent)`."""
    if not (traceparent and (provider := start_exporter())):
        return NO_SPAN
    return _recorded(provider, stage, stage, {"traceparent": traceparent})


def request_span(name: str, headers: Mapping[bytes, bytes]) -> AbstractContextManager[Span]:
    """The span of a whole request. It joins the caller's trace, if the headers name one."""
    if not (provider := start_exporter()):
        return NO_SPAN
    names = ("traceparent", "tracestate")
    carrier = {name: headers.get(name.encode(), b"").decode("latin-1") for name in names}
    return _recorded(provider, name, "Ingress", carrier)


def traceparent_of(parent: Span) -> str:
    carrier: dict[str, str] = {}
    if parent.is_recording():
        _PROPAGATOR.inject(carrier, set_span_in_context(parent))
    return carrier.get("traceparent", "")


def fail(failed: Span, error_type: str) -> None:
    failed.set_attribute("error.type", error_type)
    failed.set_status(StatusCode.ERROR)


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


@contextmanager
def _recorded(
    provider: "TracerProvider", name: str, stage: str, carrier: dict[str, str]
) -> Iterator[Span]:
    """OpenTelemetry's own context manager would record an error's message."""
    started = provider.get_tracer("kimi-serve").start_span(
        name, _PROPAGATOR.extract(carrier), SpanKind.SERVER, {"kimi.stage": stage}
    )
    try:
        yield started
    except Exception as error:
        fail(started, str(getattr(error, "code", None) or type(error).__name__))
        raise
    finally:
        started.end()
