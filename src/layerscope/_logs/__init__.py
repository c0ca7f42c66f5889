"""Reads vendors' timing logs. A format is a file with `sniff` and `parse`, and a line here."""

from contextlib import suppress
from dataclasses import astuple, replace
from pathlib import Path

from layerscope._base.errors import LayerscopeError
from layerscope._base.files import PathLike
from layerscope._logs import (
    any_table,
    executorch,
    horizon,
    litert,
    llama_bench,
    mnn,
    ncnn,
    onnxruntime,
    openvino,
    paddle_lite,
    qnn,
    rknn1,
    rknn2,
    speed_benchmark_torch,
    tflite_micro,
    torch_profiler,
    trtexec,
    vela,
)
from layerscope._logs.source import UnreadableError, read_log_text
from layerscope._logs.tables import check_run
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
    "torch.profiler": torch_profiler,
    "QNN": qnn,
    "TFLite Micro": tflite_micro,
    "Horizon": horizon,
    "Vela": vela,
    "llama-bench": llama_bench,
}
_LISTED = (
    f"The formats that can be read are {', '.join(FORMATS)}, and any table or CSV with a name "
    "column and a time column."
)
_SMALL = 500_000
"""Longer text is refused at once unless it has a format's `CLUES` or starts with a table."""


def find_tool_traits(runtime: str) -> Traits:
    """The traits of a tool that is known only from its logs: the `TRAITS` of its module."""
    modules = {module.__name__.rpartition(".")[2]: module for module in FORMATS.values()}
    modules[any_table.RUNTIME] = any_table
    return getattr(modules.get(runtime.replace("-", "_")), "TRAITS", Traits())


def read_log(path: PathLike, time_unit: str | None = None) -> tuple[Run, ...]:
    """Read the runs in a file or a pipe, or on standard input if `path` is "-"."""
    name = "standard input" if str(path) == "-" else Path(path).name
    try:
        text = read_log_text(path)
    except UnreadableError as error:
        raise LayerscopeError(f"{error} {_LISTED}") from None
    return parse_text(text, name, time_unit)


def parse_text(text: str, name: str, time_unit: str | None = None) -> tuple[Run, ...]:
    """Parse a log into one run or more. `name` is the model's name if the log gives none.

    `time_unit` is for a table of no known format whose heading states no unit.
    """
    time_unit = any_table.parse_unit(time_unit)
    if not text.strip():
        raise LayerscopeError(f"{name} is empty. Save the tool's output again. {_LISTED}")
    clues = (clue in text for reader in FORMATS.values() for clue in reader.CLUES)
    if len(text) > _SMALL and not any(clues) and not any_table.sniff(text[: _SMALL // 50]):
        raise _unknown_format(name)
    text = clean_text(text)
    log = Log(strip_prefixes(text), name)
    runs = _best_reading(text, log)
    if all(run.partial and not (run.kernels or run.op_totals) for run in runs):
        runs = _parse_any_table(text, log, time_unit, runs) or runs
    if runs:
        return runs
    if like := [title for title, reader in FORMATS.items() if reader.sniff(log)]:
        raise LayerscopeError(
            f"{name} looks like a log of {like[0]}, but has no times or rows that can be read. "
            "Check that the tool ran to its end with profiling on, and give its output as it was "
            f"printed, with whole lines. {_LISTED}"
        )
    raise _unknown_format(name)


def _parse_any_table(
    text: str, log: Log, time_unit: str | None, known: tuple[Run, ...]
) -> tuple[Run, ...]:
    """Read a table of another tool, or a known tool's table with some columns removed."""
    # What looks like a logger's prefix may be the first column, so try the text with it too.
    readings = [
        any_table.parse(form, log.name, time_unit) for form in dict.fromkeys((log.raw, text))
    ]
    runs = max((tuple(reading) for reading in readings), key=_score_reading)
    if len(known) == len(runs) == 1 and runs[0].kernels:
        whole = replace(known[0], partial=False, unread_lines=0, warnings=())
        run = replace(whole, kernels=runs[0].kernels, notes=(*whole.notes, *runs[0].notes))
        return (check_run(run, [], slack_us=0.01 * (run.reported_total_us or 0)),)
    return runs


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
