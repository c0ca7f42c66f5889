"""The precision that a model computes in, against what its chip is built for."""

from collections.abc import Iterator
from math import inf

from layerscope._analysis.findings.context import RunContext
from layerscope._analysis.roofline import rate_text
from layerscope._records import CONTRACTIONS, DTYPE_BITS, Finding

CONTRACTION_SHARE = 0.4
WORTHWHILE_RATIO = 1.5

_ADVICE = "Quantise it to int8, and check its accuracy afterwards."
_ON_ROCKCHIP = " layerscope export --runtime rknn --int8 --calibration builds it so for the chip."


def wrong_precision(context: RunContext) -> Iterator[Finding]:
    """Report floats on a chip built for int8. On a CPU the gain depends on the model."""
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
    yield context.make_finding(
        "wrong-precision",
        contractions,
        message=f"The model computes in {context.precision}, {evidence}.{spent}",
        advice=_ADVICE + _ON_ROCKCHIP * context.traits.rockchip_npu,
        effect="calibrate",
        source=source,
        saving_us=saving,
        flags="--int8 --calibration samples.npy --apply int8",  # even if no faster on this CPU
    )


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
