"""PyTorch Mobile's `speed_benchmark_torch`, and Caffe2's benchmark, which prints the same line."""

import re

from layerscope._logs.tables import (
    NUMBER,
    check_run,
    check_shares,
    doubt_lines,
    file_name,
    find_batch,
    find_text,
    make_op_total,
    rescale,
    split_invocations,
)
from layerscope._logs.text import Log
from layerscope._records import Latency, Run, Traits

_FINISHED = r"Main\srun\sfinished"
_STAGES = (r"speed_benchmark_torch\S{0,4}\s", r"Starting\sbenchmark", r"Main\sruns", _FINISHED)
_AVERAGE = rf"(Micro|Milli)seconds\sper\siter:\s({NUMBER})(?:\.(?:\sIters|$)|$)"
_SAMPLE = rf'"type":\s?"NET",[^{{}}]{{0,80}}"value":\s?"({NUMBER})"'
_TYPE_ROW = rf"(?<!\S)({NUMBER})\sms\.\s({NUMBER})%\.\s(\S++)"

CLUES = ("seconds per iter", "PyTorchObserver")
TRAITS = Traits(cpu_by_default=True)


def sniff(log: Log) -> bool:
    return bool(re.search(rf"{_FINISHED}|PyTorchObserver", log.text))


def parse(log: Log) -> list[Run]:
    runs = [_run(text, log.name) for text in split_invocations(log.text, *_STAGES)]
    return [run for run in runs if run.total_us is not None]


def _run(text: str, name: str) -> Run:
    average = re.search(_AVERAGE, text) or re.search(f"(?m){_AVERAGE}(?!\\n[\\d.])", text)
    # Versions that print milliseconds time their samples so too, though they label them "us".
    scale = 1e3 if average and average[1] == "Milli" else 1.0
    mean = rescale(average[2], scale) if average else None
    samples = tuple(rescale(value, scale) for value in re.findall(_SAMPLE, text))
    types = re.findall(_TYPE_ROW, text)
    path = find_text(r"--model[=\s]([^\s\"']++)", text)
    run = Run(
        file_name(path) if path else name,
        "speed_benchmark_torch",
        batch=find_batch(r"--input_dims[=\s](\S++)", text),
        latency_us=Latency.of(samples) if samples else Latency(mean=mean),
        reported_total_us=mean,
        op_totals=tuple(make_op_total(op, rescale(time, 1e3)) for time, _, op in types),
        samples_us=samples,
    )
    unread = re.findall(r"PyTorchObserver(?![^}]{0,200}\"\})[^\n]{0,60}", text)
    shares = [float(share) for _, share, _ in types]
    return check_run(run, doubt_lines(unread) + check_shares(shares, step=1e-4))
