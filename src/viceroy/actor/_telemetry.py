"""Spans and metrics, through OpenTelemetry. They go nowhere until the program or a variable says where."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, overload

from viceroy._base.extras import install_command

from . import runtime, tracing
from ._context import context

F = TypeVar("F", bound=Callable[..., Any])

_lock = threading.Lock()


def _is_asked_for(signal: str) -> bool:
    named = any(os.environ.get(f"OTEL_EXPORTER_OTLP_{part}ENDPOINT") for part in ("", f"{signal}_"))
    return named and os.environ.get(f"OTEL_{signal}_EXPORTER") != "none"


def _resource() -> Any:
    from opentelemetry.sdk.resources import Resource

    host, pid = os.uname().nodename, os.getpid()
    return Resource.create({"host.name": host, "process.pid": pid, "service.instance.id": f"{host}-{pid}"})


@contextlib.contextmanager
def _setting_up() -> Iterator[None]:
    try:
        with _lock:
            yield
    except ModuleNotFoundError as error:
        advice = f"span, traced and get_meter need OpenTelemetry: {install_command('opentelemetry')}"
        raise ModuleNotFoundError(advice, name=error.name) from error


@functools.cache
def _tracer() -> Any:
    with _setting_up():
        from opentelemetry import trace

        if _is_asked_for("TRACES") and isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor

            provider = TracerProvider(resource=_resource())
            provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
            trace.set_tracer_provider(provider)
        return trace.get_tracer("viceroy")


@functools.cache
def get_meter() -> Any:
    """An OpenTelemetry `Meter`."""
    with _setting_up():
        from opentelemetry import metrics

        # The class of the provider that stands in until one is set has no public name.
        if _is_asked_for("METRICS") and "Proxy" in type(metrics.get_meter_provider()).__name__:
            from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
            from opentelemetry.sdk.metrics import MeterProvider
            from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader

            reader = PeriodicExportingMetricReader(OTLPMetricExporter())
            metrics.set_meter_provider(MeterProvider([reader], _resource()))
        return metrics.get_meter("viceroy")


@contextlib.contextmanager
def span(name: str) -> Iterator[Any]:
    """Gives an OpenTelemetry span, which is the current one for the length of the block."""
    with _tracer().start_as_current_span(name) as current:
        if current.is_recording() and runtime.started():
            actor = context().actor_instance
            current.set_attributes({"viceroy.actor": actor.name, "viceroy.rank": actor.rank.rank})
        with tracing.timed("span", name) if tracing.sink else contextlib.nullcontext():
            yield current


@overload
def traced(function: F, /, *, name: str | None = None) -> F: ...
@overload
def traced(*, name: str | None = None) -> Callable[[F], F]: ...
def traced(function: Any = None, /, *, name: str | None = None) -> Any:
    """Puts each call of a `def` or `async def` in a span, which by default has the function's name."""
    if function is None:
        return functools.partial(traced, name=name)
    if not callable(function):
        raise TypeError(f"@traced goes on a function, below any @endpoint, and was given {function!r}")
    title = name or function.__name__

    def plain(*args: Any, **kwargs: Any) -> Any:
        with span(title):
            return function(*args, **kwargs)

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        with span(title):
            return await function(*args, **kwargs)

    return functools.wraps(function)(awaited if inspect.iscoroutinefunction(function) else plain)


class TracingForwarder(logging.Handler):
    """Adds each record to the current span, if there is one, and to any trace that is being recorded."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if trace := sys.modules.get("opentelemetry.trace"):
                trace.get_current_span().add_event(self.format(record), {"level": record.levelname})
            if tracing.sink:
                with tracing.timed("log", self.format(record), level=record.levelname):
                    pass
        except Exception:
            self.handleError(record)
