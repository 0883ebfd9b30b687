"""Time a piece of work, with the time that JAX spent compiling kept apart."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax

T = TypeVar("T")


class Seconds(NamedTuple):
    running: float
    compiling: float

    def plus(self, other: "Seconds") -> "Seconds":
        return Seconds(self.running + other.running, self.compiling + other.compiling)


def timed(work: Callable[[], T]) -> tuple[T, Seconds]:
    spans: list[tuple[float, float]] = []

    def record(event: str, start_time: float, end_time: float, **_: Any) -> None:
        if "/compile/" in event:
            spans.append((start_time, end_time))

    jax.monitoring.register_event_time_span_listener(record)
    start = time.time()
    try:
        result = jax.block_until_ready(work())
    finally:
        jax.monitoring.unregister_event_time_span_listener(record)
    compiling, covered = 0.0, start
    for begin, end in sorted(spans):  # traces nest, so spans overlap
        compiling += max(end - max(begin, covered), 0)
        covered = max(covered, end)
    return result, Seconds(time.time() - start - compiling, compiling)
