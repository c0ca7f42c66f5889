"""Writes a report's times as Chrome trace events, which Perfetto opens.

A report keeps each kernel's typical time, and not its start. So the trace shows one typical
inference, with the kernels end to end in the order that they ran.
"""

import json
from collections.abc import Iterator
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

from layerscope._base.errors import LayerscopeError
from layerscope._records import Kernel, Model, ReportData, Run, run_title
from layerscope._render.blocks import printable
from layerscope._render.rows import find_lineages

Event = dict[str, object]


class _Span(NamedTuple):
    """A kernel and the layers around it, outermost first. Whole nanoseconds keep nesting exact."""

    kernel: Kernel
    layers: tuple[str, ...]
    start_ns: int
    end_ns: int


def draw(report: ReportData) -> str:
    events: list[Event] = []
    for process, run in enumerate(report.runs, 1):
        tracks = {
            "Kernels of a typical inference": [*_kernel_events(run, report.model_of(run))],
            "Timed runs, with profiling off": [*_sample_events(run)],
        }
        if any(tracks.values()):
            events.append(_name_event("process_name", run_title(run)) | {"pid": process})
        for thread, (name, found) in enumerate(tracks.items(), 2 * process):
            named = [_name_event("thread_name", name), *found] if found else []
            events += [event | {"pid": process, "tid": thread} for event in named]
    if not events:
        raise LayerscopeError(
            "This report holds no times of kernels or runs, so it can't be saved as a trace. "
            "Use profile, bench or explain."
        )
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})


def _kernel_events(run: Run, model: Model | None) -> Iterator[Event]:
    lineages = find_lineages(model.layers if model else ())
    kernels = [kernel for kernel in run.kernels if kernel.time_us is not None]
    edges = _edges_ns([kernel.time_us or 0 for kernel in kernels])
    spans = [
        _Span(kernel, lineages.get(kernel.layers[0], ()) if kernel.layers else (), start, end)
        for kernel, start, end in zip(kernels, edges, edges[1:], strict=False)
    ]
    return _nested_events(spans, 0)


def _nested_events(spans: list[_Span], depth: int) -> Iterator[Event]:
    """Put neighbouring kernels of one layer inside an event for that layer."""
    for layer, group in groupby(spans, key=lambda span: span.layers[depth : depth + 1]):
        inside = list(group)
        if layer:
            yield _event(layer[0], "layer", inside[0].start_ns, inside[-1].end_ns)
            yield from _nested_events(inside, depth + 1)
        else:
            yield from map(_kernel_event, inside)


def _kernel_event(span: _Span) -> Event:
    kernel = span.kernel
    texts = {"op": kernel.op, "kind": kernel.kind, "unit": kernel.unit, "dtype": kernel.dtype}
    texts["layers"] = ", ".join(kernel.layers)
    figures = {"macs": kernel.macs, "flops": kernel.flops, "calls": kernel.calls}
    arguments = {key: printable(text) for key, text in texts.items() if text}
    return _event(kernel.name, "kernel", span.start_ns, span.end_ns) | {
        "args": arguments | {key: value for key, value in figures.items() if value}
    }


def _sample_events(run: Run) -> Iterator[Event]:
    """Show the timed runs only where there are no kernels, which they would dwarf."""
    edges = _edges_ns(list(run.samples_us) if run.kernel_sum_us is None else [])
    for start, end in pairwise(edges):
        yield _event("inference", "run", start, end)


def _edges_ns(times_us: list[float]) -> list[int]:
    return [round(time * 1000) for time in accumulate(times_us, initial=0.0)]


def _event(name: str, category: str, start_ns: int, end_ns: int) -> Event:
    times = {"ts": start_ns / 1000, "dur": (end_ns - start_ns) / 1000}
    return {"name": printable(name), "cat": category, "ph": "X", **times}


def _name_event(kind: str, name: str) -> Event:
    return {"name": kind, "ph": "M", "args": {"name": printable(name)}}
