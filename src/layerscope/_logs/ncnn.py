"""ncnn: `benchncnn`'s line for each model, and the layer times of an NCNN_BENCHMARK build."""

import re
from dataclasses import replace

from layerscope._logs.tables import (
    MICROSECONDS,
    MOST_PASSES_APART,
    NUMBER,
    Table,
    add_warnings,
    check_run,
    doubt_cut,
    doubt_lines,
    file_name,
    find_integer,
    find_tables,
    find_text,
    lines_with,
    make_kernel,
    rescale,
)
from layerscope._logs.text import Log
from layerscope._records import Kernel, Latency, Run, Shape

_FIGURES = rf"min\s=\s(?P<min>{NUMBER})\smax\s=\s(?P<max>{NUMBER})\savg\s=\s(?P<avg>{NUMBER})"
_MODEL = rf"(?<!first\s=\s)(?P<model>\S++)\s{_FIGURES}"  # Paddle-Lite prints a figure there
_BLOB = r"\[[\d\s,*]{1,80}\]"
_LAYER = (
    rf"(?P<op>[A-Za-z][\w.:]*+)\s(?P<name>\S++)\s(?P<time>{NUMBER})(?P<unit>ms|us)\s\|"
    rf"(?:\s(?P<input>{_BLOB})?\s?->(?:\s(?P<output>{_BLOB}))?)?"
    r"(?P<settings>(?:\s(?:feature_map|inch|outch|kernel|stride):\s?\d++(?:\sx\s\d++){0,2}){0,5})"
)
_LAYER_MARK = r"\d[mu]s\s\|"
_LIKE_A_LAYER = r"\d[mu]s.{0,3}\||\]\s->|^[A-Z]\w++ \S++ \d++\.\d\d[mu]s ?\S?$"
_NO_TOTAL = "ncnn prints no total with its layers, so rows that were cut off can't be noticed."

CLUES = ("avg =", "ms    |", "us    |", "ms |", "us |")


def sniff(log: Log) -> bool:
    return bool(re.search(_FIGURES, log.text) or _has_layers(log.text))


def _has_layers(text: str) -> bool:
    return bool(
        re.search(_LAYER_MARK, text)
        and re.search(r"(?<!\S)(?:Conv|Inner|Pool|Split|Gemm|Binary)", text)
    )


def parse(log: Log) -> list[Run]:
    """In a benchmark build, each model's line follows the passes over its layers."""
    runs: list[Run] = []
    settings = Run(log.name, "ncnn")
    tables = find_tables(_MODEL, log.text, rf"loop_count|num_threads|{_LAYER_MARK}")
    for table in tables:
        settings = _with_settings(settings, table.before)
        first, *others = (_model(row, settings) for row in table.rows)
        *earlier, first = _with_layers(first, table.before) or [first]
        doubts = table.find_doubts(r"(?:min|max|avg) =")
        doubts += [] if first.kernels else doubt_lines(lines_with(_LIKE_A_LAYER, table.before))
        runs += [*earlier, add_warnings(first, doubts), *others]
    return runs + _with_layers(settings, tables[-1].after if tables else log.text)


def _with_settings(run: Run, text: str) -> Run:
    gpu = find_text(r"gpu_device\s?=\s?(-?\d)", text)
    device = run.device if gpu is None else "cpu" if gpu.startswith("-") else "gpu"
    return replace(
        run, device=device, threads=find_integer("num_threads ?= ?#", text) or run.threads
    )


def _model(row: re.Match[str], settings: Run) -> Run:
    low, high, mean = (rescale(row[key], 1e3) for key in ("min", "max", "avg"))
    return replace(
        settings,
        model=file_name(row["model"]),
        precision="int8" if row["model"].endswith("_int8") else None,
        latency_us=Latency(mean=mean, min=low, max=high),
        reported_total_us=mean,
    )


def _with_layers(run: Run, text: str) -> list[Run]:
    """A run for each pass over the layers; one for them all if they are a benchmark's loops."""
    passes = find_tables(_LAYER, text, "loop_count", lambda row: row["name"])
    alike: dict[tuple[str, ...], list[Table]] = {}
    for table in passes:
        alike.setdefault(tuple(row["name"] for row in table.rows), []).append(table)
    looped = run.reported_total_us is not None or len(passes) > MOST_PASSES_APART
    groups = list(alike.values()) if looped else [[table] for table in passes]
    longest = max(alike, key=len, default=())
    whole_pass = set(longest)
    runs = []
    for group in groups:
        names = [row["name"] for row in group[0].rows]
        doubts = [doubt for table in group for doubt in table.find_doubts(_LIKE_A_LAYER)][:1]
        if len(names) < len(longest) and whole_pass.issuperset(names):
            doubts.append(doubt_cut(f"this pass has {len(names):,} of {len(longest):,} layers"))
        runs.append(check_run(_passes(run, group), doubts))
    return runs


def _passes(run: Run, group: list[Table]) -> Run:
    kernels = tuple(map(_kernel, zip(*(table.rows for table in group), strict=True)))
    notes = [_NO_TOTAL] if run.reported_total_us is None else []
    if len(group) > 1:
        notes.append(f"Times are medians of {len(group):,} passes over the layers.")
    return replace(run, kernels=kernels, notes=tuple(notes))


def _kernel(rows: tuple[re.Match[str], ...]) -> Kernel:
    row = rows[0]
    times = [rescale(row["time"], MICROSECONDS[row["unit"]]) for row in rows]
    settings = re.findall(r"(kernel|stride):\s?([\dx\s]+)", row["settings"])
    found = make_kernel(
        row["name"],
        row["op"],
        Latency.of(times).median,
        unit="GPU" if row["unit"] == "us" else "CPU",  # only Vulkan's timer prints microseconds
        input_shapes=_shapes(row["input"]),
        output_shapes=_shapes(row["output"]),
        details={key: "".join(value.split()) for key, value in settings},
    )
    return replace(found, kind="view") if found.op == "Split" else found  # it shares its blob


def _shapes(blob: str | None) -> tuple[Shape, ...]:
    """Read "[w, h, c *pack]" as (1, c x pack, h, w)."""
    sizes, _, pack = (blob or "").partition("*")
    dims = [int(size) for size in reversed(re.findall(r"\d{1,15}", sizes))]
    if not dims:
        return ()
    return ((1, dims[0] * int(find_text(r"(\d{1,3})", pack) or 1), *dims[1:]),)
