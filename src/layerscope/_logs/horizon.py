"""Horizon and D-Robotics: the output of `hrt_model_exec perf`, and its profiler.log."""

import re

from layerscope._logs.tables import (
    NUMBER,
    check_run,
    doubt_cut,
    file_name,
    find_number,
    find_text,
    make_kernel,
    rescale,
    split_invocations,
)
from layerscope._logs.text import Log
from layerscope._records import Kernel, Latency, Run

_AVERAGE = r'(?:"average_latency":|Average latency is:) ?#'
_STAGES = (r"hrt_model_exec\sperf", r'"perf_result"|Perf\sresult:', '"model_latency"')
_NODE = rf'"([^"]{{1,500}})":\s?\{{[^{{}}]{{0,200}}?"avg_time":\s?({NUMBER})[^{{}}]{{0,200}}\}}'
_SUBGRAPH = "A BPU row is a whole subgraph, which hides the times of its operators."
_THREADS = "Several threads shared the BPU, so the latency includes waiting for it."

CLUES = ("average_latency", "model_latency", "Frame totally latency")


def sniff(log: Log) -> bool:
    marks = r'"perf_result"|"model_latency"|Frame\stotally\slatency'
    return bool(re.search(marks, log.text))


def parse(log: Log) -> list[Run]:
    runs = [_parse(text, log.name) for text in split_invocations(log.text, *_STAGES)]
    return [run for run in runs if run.kernels or run.reported_total_us is not None]


def _parse(text: str, name: str) -> Run:
    _, has_nodes, rest = text.partition('"model_latency"')
    nodes, *after = re.split(r"(?<=\})\s?\}", rest, maxsplit=1)
    kernels = tuple(_kernel(node, time) for node, time in re.findall(_NODE, nodes))
    mean = find_number(_AVERAGE, text, 1e3)
    threads = find_number(r'(?:"thread_num":|Thread number is:) ?#', text)
    model = find_text(r'(?:"model_name":\s?"|--model_file[=\s])([^\s"]++)', text)
    run = Run(
        file_name(model) if model else name,
        "horizon",
        device="npu",
        threads=round(threads) if threads else None,
        latency_us=Latency(mean=mean),
        reported_total_us=mean,
        kernels=kernels,
        notes=(_SUBGRAPH,) * bool(kernels) + (_THREADS,) * ((threads or 1) > 1),
    )
    units = re.findall(_NODE, text.replace(nodes, ""))
    expected = sum(rescale(time, 1e3) for key, time in units if key.endswith("inference_time_cost"))
    if has_nodes and (not after or len(kernels) < max(nodes.count("{") - 1, nodes.count("}"))):
        return check_run(run, [doubt_cut("its list of nodes is cut or damaged")])
    is_short = kernels and (run.kernel_sum_us or 0) < 0.99 * expected
    return check_run(run, [doubt_cut("its nodes lack some of the time")] if is_short else [])


def _kernel(name: str, milliseconds: str) -> Kernel:
    name, time = name.replace("\n", ""), rescale(milliseconds, 1e3)
    if re.search(r"(?:^|-)BPU[_-]", name):
        return Kernel(name, None, "unknown", time, unit="NPU")
    if name == "Preprocess" or name.endswith("layout_convert"):
        return Kernel(name, None, "copy", time, unit="CPU", inserted=True)
    return make_kernel(name, find_text(r"_Hz([A-Z]\w*)$", name), time, unit="CPU")
