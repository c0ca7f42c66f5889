"""Reads vendors' timing logs. A format is a file with `sniff` and `parse`, and a line here."""

from contextlib import suppress
from dataclasses import astuple
from pathlib import Path

from layerscope._base.errors import LayerscopeError
from layerscope._base.files import PathLike
from layerscope._logs import (
    executorch,
    litert,
    mnn,
    ncnn,
    onnxruntime,
    openvino,
    paddle_lite,
    rknn1,
    rknn2,
    speed_benchmark_torch,
    trtexec,
)
from layerscope._logs.source import UnreadableError, read_log_text
from layerscope._logs.text import Log, clean_text, seems_wrapped, strip_prefixes, unwrap_candidates
from layerscope._records import Run, Traits

FORMATS = {
    "RKNN 1": rknn1,
    "RKNN 2": rknn2,
    "LiteRT benchmark_model": litert,
    "ncnn": ncnn,
    "MNN": mnn,
    "trtexec": trtexec,
    "ONNX Runtime": onnxruntime,
    "OpenVINO": openvino,
    "Paddle-Lite": paddle_lite,
    "speed_benchmark_torch": speed_benchmark_torch,
    "ExecuTorch": executorch,
}
_LISTED = f"The formats that can be read are {', '.join(FORMATS)}."
_SMALL = 500_000
"""Longer text is refused at once unless it has one of the `CLUES` of some format."""


def find_tool_traits(runtime: str) -> Traits:
    """The traits of a tool that is known only from its logs: the `TRAITS` of its module."""
    modules = {module.__name__.rpartition(".")[2]: module for module in FORMATS.values()}
    return getattr(modules.get(runtime.replace("-", "_")), "TRAITS", Traits())


def read_log(path: PathLike) -> tuple[Run, ...]:
    """Read the runs in a file or a pipe, or on standard input if `path` is "-"."""
    name = "standard input" if str(path) == "-" else Path(path).name
    try:
        text = read_log_text(path)
    except UnreadableError as error:
        raise LayerscopeError(f"{error} {_LISTED}") from None
    return parse_text(text, name)


def parse_text(text: str, name: str) -> tuple[Run, ...]:
    """Parse a log into one run or more. `name` is the model's name if the log gives none."""
    if not text.strip():
        raise LayerscopeError(f"{name} is empty. Save the tool's output again. {_LISTED}")
    if len(text) > _SMALL and not any(
        clue in text for reader in FORMATS.values() for clue in reader.CLUES
    ):
        raise _unknown_format(name)
    text = clean_text(text)
    log = Log(strip_prefixes(text), name)
    if runs := _best_reading(text, log):
        return runs
    if like := [title for title, reader in FORMATS.items() if reader.sniff(log)]:
        raise LayerscopeError(
            f"{name} looks like a log of {like[0]}, but has no times or rows that can be read. "
            "Check that the tool ran to its end with profiling on, and give its output as it was "
            f"printed, with whole lines. {_LISTED}"
        )
    raise _unknown_format(name)


def _unknown_format(name: str) -> LayerscopeError:
    return LayerscopeError(
        f"{name} is not a timing log that layerscope knows. Give the output of the tool that timed "
        f"the model. {_LISTED}"
    )


def _best_reading(text: str, log: Log) -> tuple[Run, ...]:
    """Parse the lines as they are and, if they may be wrapped, after joining them again."""
    runs = _parse_formats(log)
    wrapped = seems_wrapped(text, log.raw)
    # Without rows to add up, nothing shows whether a figure is missing.
    bare = not any(run.kernels or run.op_totals for run in runs)
    doubtful = any(run.warnings for run in runs) or (bare and len(text) < _SMALL)
    if not wrapped and not doubtful:
        return runs
    joined = []
    for candidate in dict.fromkeys(unwrap_candidates(text)):
        with suppress(LayerscopeError):  # a wrong way to join them is not the log's fault
            joined.append(_parse_formats(Log(candidate, log.name)))
    joined = [reading for reading in joined if _is_no_worse(reading, runs)]
    if wrapped:
        return max([*joined, runs], key=_score_reading)
    return max([runs, *joined], key=_figure_count)  # a guess must give more figures to win


def _parse_formats(log: Log) -> tuple[Run, ...]:
    readers = [reader for reader in FORMATS.values() if reader.sniff(log)]
    return tuple(run for reader in readers for run in reader.parse(log))


def _is_no_worse(joined: tuple[Run, ...], runs: tuple[Run, ...]) -> bool:
    """Accept joined lines that cause new warnings only if they give far more figures."""
    doubts = [sum(len(run.warnings) for run in some) for some in (joined, runs)]
    return doubts[0] <= doubts[1] or _figure_count(joined) > 1.5 * _figure_count(runs)


def _score_reading(runs: tuple[Run, ...]) -> tuple[int, int]:
    """Score a reading. One with unread lines counts half, as pieces of rows can look like rows."""
    weight = 1 if any(run.unread_lines for run in runs) else 2
    return _figure_count(runs) * weight, -sum(len(run.warnings) + 1 for run in runs)


def _figure_count(runs: tuple[Run, ...]) -> int:
    """Count the figures that were read. Runs that repeat a model's total count once."""
    counts = {}
    for index, run in enumerate(runs):
        figures = [run.reported_total_us, run.load_us, run.first_run_us, run.peak_memory_bytes]
        known = sum(
            figure is not None for figure in (*figures, *astuple(run.latency_us), run.threads)
        )
        rows = (
            len(run.kernels)
            + sum(total.count or 1 for total in run.op_totals)
            + len(run.samples_us)
        )
        counts[run.model, run.reported_total_us or -index] = 1 + known + rows
    return sum(counts.values())
