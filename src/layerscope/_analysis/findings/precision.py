"""The precision that a model computes in, against what its chip is built for."""

from collections.abc import Iterator
from dataclasses import replace
from math import inf

from layerscope._analysis.findings.context import OWN_RULE, RunContext
from layerscope._analysis.roofline import rate_text
from layerscope._records import CONTRACTIONS, DTYPE_BITS, Finding, Kernel

CONTRACTION_SHARE = 0.4
WORTHWHILE_RATIO = 1.5

LARGE_SHARE = 0.3
LARGE_MACS = 3_000_000
LARGE_MACS_PER_OUTPUT = 96
"""A smaller layer loses more in converting to and from int8 than it gains."""

_QUANTISE = "Quantise it to int8, and check its accuracy afterwards."


def wrong_precision(context: RunContext) -> Iterator[Finding]:
    """Report a float model on an NPU or a GPU that is built for int8."""
    bits = DTYPE_BITS.get(context.precision or "", 0)
    contractions = context.select(lambda k: k.kind in CONTRACTIONS and k.kind != "attention")
    if bits <= 8 or _is_contradicted(context):
        return
    if context.kernels and not context.is_significant(contractions, CONTRACTION_SHARE):
        return
    rates = context.chip.flops_per_s if context.chip and not context.chip.measured else {}
    now, best = rates.get(context.precision or ""), rates.get("int8")
    if context.chip and now and best:
        if best < WORTHWHILE_RATIO * now:
            return
        evidence = (
            f"where {context.chip.name} peaks at {rate_text(now, context.precision)}; in int8 it "
            f"is {best / now:.3g} times as fast ({rate_text(best, 'int8')})"
        )
        saving, source = (
            _max_saving(context, contractions, best / now, bits / 8),
            context.chip.source,
        )
    elif context.traits.rockchip_npu or (best and context.unit != "CPU"):
        evidence = f"on {'an NPU' if context.unit == 'NPU' else 'a GPU'} built for int8"
        saving = _max_saving(context, contractions, inf, bits / 8) if context.timed else None
        source = context.chip.source if context.chip and best else "Rockchip's peak rates"
    else:
        return
    spent = (
        f" Convolutions and matrix multiplications take {context.describe_time(contractions)}."
        if context.timed
        else ""
    )
    unsure = "" if now and best else " Not all its rates are known, so the gain is not known."
    finding = context.make_finding(
        "wrong-precision",
        contractions,
        message=f"The model computes in {context.precision}, {evidence}.{unsure}{spent}",
        advice=_QUANTISE,
        effect="calibrate",
        source=source,
        saving_us=saving,
        flags=("--int8", "--calibration", "samples.npy", "--apply", "int8"),  # even if slower here
    )
    if context.traits.rockchip_npu:
        finding = replace(finding, command=_rknn_command(context))
    yield replace(finding, max_speedup=None) if unsure else finding


def _rknn_command(context: RunContext) -> str | None:
    """The toolkit must quantise the model itself: it gives wrong outputs for our QDQ files."""
    if not context.commands or any(own.rule == "wrong-precision" for own in context.traits.advice):
        return None  # an older toolkit, which `export` does not drive
    chip = context.chip.name if context.chip else "CHIP"
    flags = ("--runtime", "rknn", "--int8", "--calibration", "samples.npy", "--chip", chip)
    return context.commands.export(".rknn", *flags)


def int8_on_cpu(context: RunContext) -> Iterator[Finding]:
    """Report large convolutions and matrix multiplications, which int8 usually speeds up."""
    if not (context.traits.fast_int8 and context.unit == "CPU" and context.precision == "float32"):
        return
    indices = context.select(lambda kernel: _is_large(kernel, context))
    if context.timed and context.commands and context.is_significant(indices, LARGE_SHARE):
        yield context.make_finding(
            "int8",
            indices,
            message="Large convolutions and matrix multiplications in float32 take "
            f"{context.describe_time(indices)}{context.count_suffix(indices, 'layer')}.",
            advice="Quantise them to int8. The command measures which layers gain, and keeps the "
            "accuracy on your samples within 1%.",
            effect="calibrate",
            source=OWN_RULE,
            saving_us=context.time(indices),
            flags=("--int8", "--data", "SAMPLES"),
        )


def _is_large(kernel: Kernel, context: RunContext) -> bool:
    op, macs = context.operator(kernel), kernel.macs or 0
    if op is None or op.kind not in ("convolution", "matmul") or macs < LARGE_MACS:
        return False
    weighted = any(tensor.role != "activation" for tensor in op.inputs[:2])
    return weighted and macs >= LARGE_MACS_PER_OUTPUT * (op.outputs[0].elements or macs)


def _is_contradicted(context: RunContext) -> bool:
    """Whether the run was faster than this precision allows."""
    roofline = context.run.roofline
    return bool(
        roofline and roofline.macs and roofline.peak_flops_per_s and not roofline.min_latency_us
    )


def _max_saving(
    context: RunContext, contractions: list[int], by_rate: float, by_size: float
) -> float | None:
    """Contractions gain at most the ratio of the peaks, and other kernels that of their bytes."""
    fastest = max(by_rate, by_size)
    if not context.timed:
        return context.whole_us and context.whole_us * (1 - 1 / fastest)
    heavy = context.time(contractions)
    return heavy * (1 - 1 / fastest) + (context.sum_us - heavy) * (1 - 1 / by_size)
