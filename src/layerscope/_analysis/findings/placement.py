"""Work that runs in the wrong place, or that only moves data."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from layerscope._analysis.decoder_parts import part_of
from layerscope._analysis.findings.commands import Commands
from layerscope._analysis.findings.context import OWN_RULE, RunContext, is_boundary, type_name
from layerscope._analysis.findings.decoding import CUT_OFF, cut_flags, is_decoding, is_detection
from layerscope._analysis.kernels import find_output_reshapes
from layerscope._base.units import duration, percent, plural
from layerscope._records import CONTRACTIONS, Effect, Finding, Kernel, Run

FALLBACK_SHARE = 0.05
COPY_SHARE = {"NPU": 0.2, "GPU": 0.2, "CPU": 0.35}

_RKNN_COPIES = "RKNN2 SDK guide 5.2.4"


def provider_fallback(run: Run, index: int | None) -> Iterator[Finding]:
    """Name the layers that the chosen provider leaves to the CPU, however little they take."""
    if not run.placement or not (left := run.placement.fallbacks) or run.error:
        return
    left = tuple(sorted(left, key=lambda fallback: -(fallback.time_us or 0)))
    types = ", ".join(list(dict.fromkeys(fallback.op or "unknown" for fallback in left))[:3])
    parts, total = run.placement.parts, run.placement.kernel_sum_us
    split = f", which splits its work into {parts} parts" if parts > 1 else ""
    time = duration(run.placement.fallback_us)
    cost = f": {time} ({percent(run.placement.fallback_us / total)} of the time)" if total else ""
    name = (run.provider or "").partition(":")[0]
    yield Finding(
        "cpu-fallback",
        f"{name} leaves {plural(len(left), 'operator')} ({types}) to the CPU{split}{cost}.",
        f"Rewrite these layers with operators that {name} supports, or move them to the end of "
        "the model, so that the data is transferred only once.",
        None,
        "depends",
        OWN_RULE,
        layers=tuple(dict.fromkeys(fallback.layer for fallback in left)),
        run=index,
    )


def cpu_fallback(context: RunContext) -> Iterator[Finding]:
    if context.run.placement:
        yield from provider_fallback(context.run, context.run_index)
        return
    working = context.select(lambda k: not (k.inserted or is_boundary(k) or k.kind == "view"))
    if not context.timed:
        working = sorted(set(working) - find_output_reshapes(context.kernels))
    fallen = {index for index in working if _fell_back(context.kernels[index], context)}
    fallen -= set(context.select(is_detection))
    if not fallen or len(fallen) == len(working) or context.traits.portable_kernels:
        return
    indices, affected = sorted(fallen), sorted(context.with_conversions(fallen))
    parts = sum(not on_cpu for on_cpu, _ in groupby(working, key=fallen.__contains__))
    if not context.is_significant(affected, FALLBACK_SHARE):
        return
    unit = "delegate" if context.unit == "CPU" else context.unit
    at_end = context.unit == "NPU" and is_decoding(context, indices)
    split = f", which splits its work into {parts} parts" if parts > 1 else ""
    yield context.make_finding(
        "cpu-fallback",
        indices,
        message=f"The {unit} leaves {plural(len(indices), 'operator')} "
        f"({context.describe_types(indices)}) to "
        f"{'the built-in kernels' if context.unit == 'CPU' else 'the CPU'}{split}"
        f"{context.time_suffix(indices)}.",
        advice=CUT_OFF
        if at_end
        else f"Rewrite that part with operators that the {unit} supports, or move it to the "
        "end of the model, so that the data is transferred only once.",
        effect="exact" if at_end else "depends",
        source="RKNN2 SDK guide 5.2.2.3" if context.traits.rockchip_npu else OWN_RULE,
        saving_us=context.time(indices),
        flags=cut_flags(context, indices) if at_end else None,
    )


def _fell_back(kernel: Kernel, context: RunContext) -> bool:
    """Whether a kernel ran on the CPU, or outside the delegate, in an accelerated run."""
    return kernel.details.get("delegated") == 0 or (kernel.unit == "CPU" and context.unit != "CPU")


def portable_kernels(context: RunContext) -> Iterator[Finding]:
    """Report ExecuTorch's portable kernels, which are reference code."""
    if not context.traits.portable_kernels:
        return
    indices = context.select(
        lambda k: k.name.startswith("native_call_") or k.details.get("delegated") == 0
    )
    heavy = [index for index in indices if context.kernels[index].kind in CONTRACTIONS]
    delegates = any(kernel.details.get("delegated") for kernel in context.kernels)
    if not (
        context.is_significant(heavy, FALLBACK_SHARE)
        or (delegates and context.is_significant(indices, 0.2))
    ):
        return
    finding = context.make_finding(
        "cpu-fallback",
        indices,
        message=f"ExecuTorch's portable kernels, and no delegate, run "
        f"{plural(len(indices), 'operator')} ({context.describe_types(indices)})"
        f"{context.time_suffix(indices)}.",
        advice="Rewrite them with operators that the delegate supports."
        if delegates
        else "Lower the model to the XNNPACK delegate: the portable kernels are not optimised.",
        effect="depends" if delegates else "rounding",
        source="ExecuTorch FAQ",
        saving_us=context.time(indices),
    )
    lower = (context.commands or Commands()).export(".pte", "--runtime", context.run.runtime)
    yield finding if delegates else replace(finding, command=lower)


def copy_overhead(context: RunContext) -> Iterator[Finding]:
    indices = context.select(
        lambda k: k.kind in ("copy", "view", "quantize") and k.time_us and not is_boundary(k)
    )
    if context.phase == "decode":  # copies of the cache have a finding of their own
        indices = [
            n for n in indices if part_of(context.kernels[n], context.parts) != "cache copies"
        ]
    if not context.timed:
        return
    is_top = context.phase != "decode" and _top_type_copies(context)
    if not (context.is_significant(indices, COPY_SHARE[context.unit]) or is_top):
        return
    if context.partial and not context.whole_us:  # a few rows of a model say nothing of its shares
        return
    advice, effect, source = _copy_advice(context, indices)
    yield context.make_finding(
        "copy-overhead",
        indices,
        message=f"Moving and converting data ({context.describe_types(indices)}) takes "
        f"{context.describe_time(indices)}{context.count_suffix(indices, 'kernel')}.",
        advice=advice,
        effect=effect,
        source=source,
        saving_us=context.time(indices),
    )


def _top_type_copies(context: RunContext) -> bool:
    """Whether the operator type with the most time does nothing but copy."""
    times: dict[tuple[str, bool], float] = defaultdict(float)
    for kernel in context.kernels:
        copies = kernel.kind == "copy" and not is_boundary(kernel)
        times[type_name(kernel), copies] += kernel.time_us or 0
    return max(times, key=times.__getitem__)[1]


def _copy_advice(context: RunContext, indices: Sequence[int]) -> tuple[str, Effect, str]:
    if not context.traits.rockchip_npu:
        advice = (
            "Merge runs of transposes and reshapes, and look at the operators next to each "
            "conversion: they lack a kernel in the layout or precision that their neighbours use."
        )
        return advice, "depends", OWN_RULE
    if context.is_mostly(indices, "transpose|reshape|permute"):
        advice = "Merge each run of Transpose and Reshape into one: on an NPU each moves the data."
        return advice, "exact", _RKNN_COPIES
    advice = "Merge runs of them, and split or concatenate less often or at a lower resolution."
    return advice, "depends", _RKNN_COPIES
