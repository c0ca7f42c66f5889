"""The shortest time that a chip's peak rates allow a model, and what limits each kernel."""

from collections.abc import Iterable
from dataclasses import replace
from math import inf, prod
from typing import NamedTuple

from layerscope._analysis.chips import Chip
from layerscope._analysis.cost import cost
from layerscope._analysis.memory_traffic import (
    distinct,
    find_cache_inputs,
    is_integer,
    read_weights,
    sum_bytes,
)
from layerscope._base import units as units
from layerscope._records import (
    DTYPE_BITS,
    Graph,
    Kernel,
    Roofline,
    Run,
    Tensor,
    main_precision,
    storage_bytes,
)

NEAR_PEAK = 0.5
"""With one peak unknown, a kernel must have this share of the other to be called bound by it."""
FAR_FROM_PEAK = 0.1
"""A kernel with less of both peaks than this is held back by neither."""
SMALL_KERNEL_US = 50
_SLOW_ARITHMETIC = frozenset({"activation", "softmax", "pooling", "normalization", "resize"})


class Work(NamedTuple):
    """The work that no schedule can avoid. `tensors` and `cache` must cross the memory bus.

    A quantised model has its weights in `quantized` instead, and `stored` is their precision.
    """

    macs: int | None = None
    tensors: tuple[Tensor, ...] = ()
    quantized: tuple[Tensor, ...] = ()
    stored: str | None = None
    cache: tuple[Tensor, ...] = ()

    def nbytes(self, precision: str | None) -> int:
        """The bytes, with no tensor wider than `precision` unless the model itself says so."""
        is_narrower = DTYPE_BITS.get(precision or "", 64) < DTYPE_BITS.get(self.stored or "", 0)
        weights = sum_bytes(self.quantized, precision if is_narrower else None)
        return weights + sum_bytes(self.tensors, precision) + sum_bytes(self.cache)


def count_work(graph: Graph) -> Work:
    """Count MACs, weights, inputs and outputs. Activations may stay on the chip, so don't count.

    A decoding step must read its cache, but can append to it in place.
    """
    weights = tuple(distinct(read_weights(graph.ops)))
    macs = sum(found.macs for found in map(cost, graph.ops) if found)
    cache = tuple(find_cache_inputs(graph))
    ports = graph.outputs[:1] if cache else (*graph.inputs, *graph.outputs)
    stored = main_precision((weight.dtype, prod(weight.shape)) for weight in graph.weights)
    if "int" in stored and any(map(is_integer, weights)):
        return Work(macs, ports, weights, stored, cache)
    return Work(macs, (*weights, *ports), cache=cache)


def build_roofline(chip: Chip, precision: str | None, work: Work) -> Roofline:
    compute, bandwidth = chip.flops_per_s.get(precision or ""), chip.bytes_per_s
    times = {
        "compute": _time_us(2 * (work.macs or 0), compute),
        "memory": _time_us(work.nbytes(precision), bandwidth),
    }
    limit = max(times, key=times.__getitem__) if any(times.values()) else None
    doubt = None
    if compute is None:
        doubt = f"no {precision + ' ' if precision else ''}compute rate is known for {chip.name}"
    elif work.macs is None:
        doubt = "the model's MACs are not known"
    elif not work.macs:
        doubt = "the model has no convolutions or matrix multiplications for the peak rate to bound"
    shortest = times[limit] if limit else None
    return Roofline(
        chip.name,
        precision,
        compute,
        bandwidth,
        chip.source,
        shortest,
        work.macs,
        limit,
        doubt=doubt,
        cores=chip.cores,
    )


def rate_text(per_s: float, precision: str | None) -> str:
    """Such as "100 GFLOP/s" or "3.00 TOP/s"."""
    noun = "OP/s" if "int" in (precision or "") else "FLOP/s"
    return units.size(per_s).replace("k", "K").removesuffix("B") + noun


def _time_us(amount: float | None, rate: float | None) -> float:
    return amount / rate * 1e6 if amount and rate else 0.0


def fastest_us(run: Run) -> float | None:
    """The shortest whole-model time that was really seen."""
    return run.latency_us.min or whole_us(run)


def whole_us(run: Run) -> float | None:
    """The time of one inference. If none is stated, the sum of the rows of a complete log."""
    if run.total_us or run.partial:
        return run.total_us or None
    return run.kernel_sum_us or sum(total.time_us for total in run.op_totals) or None


def raise_peaks_to_run(chip: Chip, precision: str, work: Work, run: Run) -> tuple[Chip, list[str]]:
    """Raise measured peaks to the rates of a faster run, and return notes that say so."""
    shortest, notes = fastest_us(run), []
    if not shortest:
        return chip, []
    probed = chip.flops_per_s.get(precision)
    seen = max([2e6 * (work.macs or 0) / shortest, *_kernel_rates(run.kernels)])
    if probed and seen > probed:
        chip = chip._replace(flops_per_s={precision: seen})
        notes.append(
            f"This run beat the probe's {rate_text(probed, precision)}, so its own best rate "
            "stands as the peak."
        )
    streamed = 1e6 * work.nbytes(precision) / shortest
    if chip.bytes_per_s and streamed > chip.bytes_per_s:
        notes.append(
            f"This run read its weights faster than the probe's {units.size(chip.bytes_per_s)}/s, "
            "as a cache can, so its own rate stands as the bandwidth."
        )
        chip = chip._replace(bytes_per_s=streamed)
    return chip, notes


def _kernel_rates(kernels: Iterable[Kernel]) -> list[float]:
    """The FLOP/s of the kernels that are long enough to be timed exactly."""
    return [2e6 * k.macs / k.time_us for k in kernels if k.macs and k.time_us and k.time_us >= 100]


def apply_roofline(run: Run, roofline: Roofline) -> Run:
    """Add the run's distance from the bound, and what limits each kernel.

    If the run beat the bound, the chip, the precision or the MACs are wrong, and it is dropped.
    """
    shortest, seen, whole = roofline.min_latency_us, fastest_us(run), whole_us(run)
    if shortest and seen and shortest > seen * (1 + 1e-9):
        doubt = (
            f"the run took {units.duration(seen)}, less than the {units.duration(shortest)} that "
            "these rates allow, so the chip, the precision or the MACs are wrong"
        )
        return replace(
            run, roofline=replace(roofline, min_latency_us=None, limit=None, doubt=doubt)
        )
    if shortest and whole:
        roofline = replace(roofline, min_latency_us=min(shortest, seen or whole))
        roofline = replace(roofline, distance=max(whole / shortest, 1.0))
    elif not whole:
        roofline = replace(roofline, doubt="there is no time for the whole model")
    return replace(
        run, roofline=roofline, kernels=tuple(_with_bound(k, roofline) for k in run.kernels)
    )


def _with_bound(kernel: Kernel, roofline: Roofline) -> Kernel:
    """Add a kernel's bound and efficiency, which stops at 1 as a cache can beat the memory."""
    if kernel.time_us is None or kernel.efficiency:  # the log's own figure stands
        return kernel
    compute, bandwidth = roofline.peak_flops_per_s, roofline.peak_bytes_per_s
    nbytes, time_us = _bytes_moved(kernel), kernel.time_us or inf
    by_compute = _time_us(2 * (kernel.macs or 0), compute) / time_us
    by_memory = _time_us(nbytes, bandwidth) / time_us
    efficiency = min(max(by_compute, by_memory), 1.0)
    bound: str | None = "compute" if by_compute > by_memory else "memory"
    if not (compute and bandwidth and nbytes is not None):
        bound = kernel.bound or (bound if efficiency >= NEAR_PEAK else None)
    elif efficiency < FAR_FROM_PEAK:
        if kernel.time_us < SMALL_KERNEL_US * kernel.calls or not nbytes:
            bound = "overhead"
        elif kernel.kind in _SLOW_ARITHMETIC:  # an exp or a window takes no multiply-add unit
            bound = "compute"
    return replace(kernel, bound=bound, efficiency=efficiency or None)


def _bytes_moved(kernel: Kernel) -> int | None:
    """The bytes that a kernel moves. For a copy that the runtime added, its shapes tell."""
    if kernel.bytes_moved is not None or kernel.kind not in ("copy", "view"):
        return kernel.bytes_moved
    if kernel.kind == "view":
        return 0
    shape = kernel.output_shapes[0] if kernel.output_shapes else None
    return None if shape is None else storage_bytes(2 * prod(shape) * kernel.calls, kernel.dtype)
