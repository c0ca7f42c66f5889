"""Work that runs in the wrong place, or that only moves data."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from layerscope._analysis.findings.context import OWN_RULE, RunContext, is_boundary
from layerscope._analysis.kernels import find_output_reshapes
from layerscope._base.units import plural
from layerscope._records import CONTRACTIONS, Effect, Finding, Kernel

FALLBACK_SHARE = 0.05
COPY_SHARE = {"NPU": 0.2, "GPU": 0.2, "CPU": 0.35}
POST_PROCESSING_SHARE = 0.1

_FALLBACK_SOURCES = {"rknn": "RKNN2 SDK guide 5.2.2.3", "lite": "TensorFlow Lite GPU guide"}
_RKNN_COPIES = "RKNN2 SDK guide 5.2.4"
_COPY_ADVICE: Sequence[tuple[str, str, str, Effect, str]] = (
    (
        "rknn",
        "transpose|reshape|permute",
        "Merge each run of Transpose and Reshape into one: on an NPU each of them moves the data.",
        "exact",
        _RKNN_COPIES,
    ),
    (
        "rknn",
        "",
        "Merge runs of them, and split or concatenate less often or at a lower resolution.",
        "depends",
        _RKNN_COPIES,
    ),
    (
        "trtexec",
        "^quantizelinear",
        "Quantise the residual inputs of the additions too, so that each QuantizeLinear can fuse "
        "into the convolution before it.",
        "calibrate",
        "NVIDIA's TensorFlow quantization toolkit, on Q/DQ nodes in residual connections",
    ),
    (
        "trtexec",
        "",
        "Keep neighbouring layers in one precision, and their channels in multiples of 8 (FP16) "
        "or 32 (INT8), so that TensorRT has no need to reformat between them.",
        "retrain",
        "TensorRT developer guide",
    ),
    (
        "",
        "",
        "Merge runs of transposes and reshapes, and look at the operators next to each "
        "conversion: they lack a kernel in the layout or precision that their neighbours use.",
        "depends",
        OWN_RULE,
    ),
)
"""The first line applies that fits the runtime and the operators with most of the copying time."""
_DETECTION = re.compile(r"(?i)detection_?(postprocess|output)|non_?max_?suppression|nms\b")


def cpu_fallback(case: RunContext) -> Iterator[Finding]:
    working = case.where(lambda k: not (k.inserted or is_boundary(k) or k.kind == "view"))
    if not case.timed:
        working = sorted(set(working) - find_output_reshapes(case.kernels))
    fallen = {number for number in working if _fell_back(case.kernels[number], case)}
    fallen -= set(case.where(_is_detection))
    if not fallen or len(fallen) == len(working) or case.run.runtime == "executorch":
        return
    numbers, affected = sorted(fallen), sorted(case.with_conversions(fallen))
    parts = sum(not on_cpu for on_cpu, _ in groupby(working, key=fallen.__contains__))
    if not case.matters(affected, FALLBACK_SHARE):
        return
    place = "delegate" if case.unit == "CPU" else case.unit
    split = f", which splits its work into {parts} parts" if parts > 1 else ""
    yield case.finding(
        "cpu-fallback",
        numbers,
        message=f"The {place} leaves {plural(len(numbers), 'operator')} ({case.names(numbers)}) "
        f"to {'the built-in kernels' if case.unit == 'CPU' else 'the CPU'}{split}"
        f"{case.spent(numbers)}.",
        advice=f"Rewrite that part with operators that the {place} supports, or move it to the "
        "end of the model, so that data changes hands once.",
        effect="depends",
        source=_FALLBACK_SOURCES.get(case.run.runtime[:4], OWN_RULE),
        saving_us=case.time(affected),
    )


def _fell_back(kernel: Kernel, case: RunContext) -> bool:
    """An engine that prints its CPU rows among accelerated ones says which are which."""
    return kernel.details.get("delegated") == 0 or (kernel.unit == "CPU" and case.unit != "CPU")


def portable_kernels(case: RunContext) -> Iterator[Finding]:
    """ExecuTorch's portable kernels are reference code."""
    if case.run.runtime != "executorch":
        return
    numbers = case.where(
        lambda k: k.name.startswith("native_call_") or k.details.get("delegated") == 0
    )
    heavy = [number for number in numbers if case.kernels[number].kind in CONTRACTIONS]
    delegates = any(kernel.details.get("delegated") for kernel in case.kernels)
    if not (case.matters(heavy, FALLBACK_SHARE) or (delegates and case.matters(numbers, 0.2))):
        return
    finding = case.finding(
        "cpu-fallback",
        numbers,
        message=f"ExecuTorch's portable kernels, and no delegate, run "
        f"{plural(len(numbers), 'operator')} ({case.names(numbers)}){case.spent(numbers)}.",
        advice="Rewrite them with operators that the delegate supports."
        if delegates
        else "Lower the model to the XNNPACK delegate: the portable kernels are not optimised.",
        effect="depends" if delegates else "rounding",
        source="ExecuTorch FAQ",
        saving_us=case.time(numbers),
    )
    lower = "layerscope export MODEL --runtime executorch -o OUT.pte"
    yield finding if delegates else replace(finding, command=lower)


def copy_overhead(case: RunContext) -> Iterator[Finding]:
    numbers = case.where(
        lambda k: k.kind in ("copy", "view", "quantize") and k.time_us and not is_boundary(k)
    )
    if not case.timed or not case.matters(numbers, COPY_SHARE[case.unit]):
        return
    if case.partial and not case.whole_us:  # a few rows of a model say nothing of its shares
        return
    advice, effect, source = next(
        line[2:]
        for line in _COPY_ADVICE
        if case.run.runtime.startswith(line[0]) and _mostly(line[1], numbers, case)
    )
    yield case.finding(
        "copy-overhead",
        numbers,
        message=f"Moving and converting data ({case.names(numbers)}) takes {case.cost(numbers)}"
        f"{case.within(numbers, 'kernel')}.",
        advice=advice,
        effect=effect,
        source=source,
        saving_us=case.time(numbers),
    )


def _mostly(pattern: str, numbers: Sequence[int], case: RunContext) -> bool:
    spellings = ((n, case.kernels[n].op or case.kernels[n].name) for n in numbers)
    fitting = [number for number, text in spellings if re.search(pattern, text.lower())]
    return case.time(fitting) > case.time(numbers) / 2


def _is_detection(kernel: Kernel) -> bool:
    return bool(_DETECTION.search(kernel.op or kernel.name))


def post_processing(case: RunContext) -> Iterator[Finding]:
    numbers = case.where(_is_detection) or _box_decoding(case)
    if case.run.runtime == "trtexec":  # its plug-ins beat an application's code
        return
    if case.timed and case.matters(numbers, POST_PROCESSING_SHARE):
        yield case.finding(
            "post-processing",
            numbers,
            message=f"Post-processing inside the model ({case.names(numbers)}) takes "
            f"{case.cost(numbers)}.",
            advice="Cut it off the graph and do it in the application, where boxes with a low "
            "score can be dropped before they are decoded. What is left of that work moves there.",
            effect="exact",
            source="rknn_model_zoo FAQ" if case.unit == "NPU" else OWN_RULE,
            saving_us=case.time(case.with_conversions(numbers)),
        )


def _box_decoding(case: RunContext) -> list[int]:
    """An NPU's last kernels, after every product, where they gate, scale and gather results."""
    products = case.where(lambda kernel: kernel.kind in CONTRACTIONS)
    if case.unit != "NPU" or case.partial or not case.ordered or not products:
        return []
    tail = [
        n for n in range(products[-1] + 1, len(case.kernels)) if not is_boundary(case.kernels[n])
    ]
    kinds = [case.kernels[number].kind for number in tail]
    joined = any("concat" in (case.kernels[number].op or "").lower() for number in tail)
    convolutional = case.kernels[products[-1]].kind == "convolution"
    return tail if convolutional and joined and kinds.count("elementwise") >= 3 else []
