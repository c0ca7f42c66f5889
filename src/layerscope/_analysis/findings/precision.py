"""The precision that a model computes in, against what its chip is built for."""

from collections.abc import Iterator
from math import inf

from layerscope._analysis.findings.context import RunContext
from layerscope._analysis.roofline import rate_text
from layerscope._records import CONTRACTIONS, DTYPE_BITS, Finding

PRODUCTS_DOMINATE = 0.4
WORTHWHILE_RATIO = 1.5

_RKNN2 = " layerscope export --runtime rknn --int8 --calibration builds it so for the chip."
_HOW = {
    "rknn": _RKNN2,
    "rknn2": _RKNN2,
    "rknn1": " With rknn-toolkit, build with do_quantization=True and a dataset of real inputs.",
    "trtexec": " TensorRT needs --int8 for a model with QuantizeLinear nodes.",
}


def wrong_precision(case: RunContext) -> Iterator[Finding]:
    """A CPU is left alone: whether int8 helps there depends on the model, and must be measured."""
    bits = DTYPE_BITS.get(case.precision or "", 0)
    products = case.where(lambda k: k.kind in CONTRACTIONS and k.kind != "attention")
    if bits <= 8 or _is_contradicted(case):
        return
    if case.kernels and not case.matters(products, PRODUCTS_DOMINATE):
        return
    rates = case.chip.flops_per_s if case.chip and not case.chip.measured else {}
    now, best = rates.get(case.precision or ""), rates.get("int8")
    if case.chip and now and best:
        if best < WORTHWHILE_RATIO * now:
            return
        evidence = (
            f"where {case.chip.name} peaks at {rate_text(now, case.precision)}; in int8 it is "
            f"{best / now:.3g} times as fast ({rate_text(best, 'int8')})"
        )
        saving, source = _saving(case, products, best / now, bits / 8), case.chip.source
    elif case.run.runtime.startswith("rknn") or (best and case.unit != "CPU"):
        evidence = f"on {'an NPU' if case.unit == 'NPU' else 'a GPU'} built for int8"
        saving = _saving(case, products, inf, bits / 8) if case.timed else None
        source = case.chip.source if case.chip and best else "Rockchip's peak rates"
    else:
        return
    spent = f" Convolutions and matrix products take {case.cost(products)}." if case.timed else ""
    yield case.finding(
        "wrong-precision",
        products,
        message=f"The model computes in {case.precision}, {evidence}.{spent}",
        advice="Quantise it to INT8, and check its accuracy afterwards."
        + _HOW.get(case.run.runtime, ""),
        effect="calibrate",
        source=source,
        saving_us=saving,
        flags="--int8 --calibration samples.npy --apply int8",  # even if no faster on this CPU
    )


def _is_contradicted(case: RunContext) -> bool:
    """The run was faster than this precision allows."""
    roofline = case.run.roofline
    return bool(
        roofline and roofline.macs and roofline.peak_flops_per_s and not roofline.min_latency_us
    )


def _saving(case: RunContext, products: list[int], by_rate: float, by_size: float) -> float | None:
    """Products gain at most the ratio of the peaks; the rest, that of the bytes that they move."""
    fastest = max(by_rate, by_size)
    if not case.timed:
        return case.whole_us and case.whole_us * (1 - 1 / fastest)
    heavy = case.time(products)
    return heavy * (1 - 1 / fastest) + (case.sum_us - heavy) * (1 - 1 / by_size)
