"""Reads the timed events of a Chrome trace, which ONNX Runtime and torch.profiler both write."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

from layerscope._logs.arrays import JsonObject, is_figure
from layerscope._records import Kernel, Latency


@dataclass(frozen=True, eq=False)
class Span:
    """An event with a start and a duration, in microseconds."""

    name: str
    category: str
    thread: str
    start: float
    duration: float
    args: JsonObject

    @property
    def end(self) -> float:
        return self.start + self.duration


def read_span(event: JsonObject) -> Span | None:
    """Return None for an event that has no duration, or that is damaged."""
    if not (is_figure(event.get("ts"), 1e18) and is_figure(event.get("dur"))):
        return None
    args = event["args"] if isinstance(event.get("args"), dict) else {}
    name, category, thread = (str(event.get(key, "")) for key in ("name", "cat", "tid"))
    return Span(name, category, thread, event["ts"], float(event["dur"]), args)


def sort_spans(spans: Iterable[Span]) -> list[Span]:
    return sorted(spans, key=lambda span: span.start)


def group_spans(spans: Iterable[Span], outer: Sequence[Span]) -> list[list[Span]]:
    """List the spans that start inside each of the sorted `outer` ones. The rest are dropped."""
    by_thread = defaultdict(list)  # concurrent runs overlap, each on its own thread
    for index, span in enumerate(outer):
        by_thread[span.thread].append(index)
    groups: list[list[Span]] = [[] for _ in outer]
    for span in spans if outer else ():
        indices = by_thread.get(span.thread) or range(len(outer))
        index = indices[bisect_right(indices, span.start, key=lambda at: outer[at].start) - 1]
        if outer[index].start <= span.start <= outer[index].end:
            groups[index].append(span)
    return groups


def measure_own_times(
    spans: Sequence[Span], is_parent: Callable[[Span], bool]
) -> dict[Span, float]:
    """Return the duration of each of the sorted spans. A parent's excludes the spans inside it."""
    own = {span: span.duration for span in spans}
    open_by_thread: dict[str, list[Span]] = defaultdict(list)
    for span in spans:
        parents = open_by_thread[span.thread]
        while parents and span.start >= parents[-1].end:
            parents.pop()
        if parents:
            own[parents[-1]] -= span.duration
        if is_parent(span):
            parents.append(span)
    return {span: round(max(time, 0.0), 6) for span, time in own.items()}


def merge_runs(
    runs: Sequence[Sequence[tuple[Hashable, Span, float]]],
    make: Callable[[Span], Kernel],
    skip_runs: int = 0,
    with_best: bool = False,
) -> tuple[Kernel, ...]:
    """Make a kernel for each key, with its median time over the runs that are not skipped.

    A run lists the key, the span and the time of each call. Calls with one key are added up.
    `with_best` adds the detail `min_us`, the best time of all the runs.
    """
    first: dict[Hashable, Span] = {}
    times: dict[Hashable, list[float]] = defaultdict(lambda: [0.0] * len(runs))
    calls: dict[Hashable, int] = defaultdict(int)
    for index, run in enumerate(runs):
        for key, span, time in run:
            times[key][index] += time
            if index >= skip_runs:
                first.setdefault(key, span)
                calls[key] += 1
    return tuple(
        replace(
            make(span),
            time_us=Latency.of(times[key][skip_runs:]).median,
            calls=max(1, round(calls[key] / (len(runs) - skip_runs))),
            details={"min_us": min(times[key])} if with_best else {},
        )
        for key, span in first.items()
    )
