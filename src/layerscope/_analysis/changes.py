"""What changed from one model to another, and whether that is more than was allowed."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import NamedTuple

from layerscope._analysis.memory import estimate
from layerscope._base import units as units
from layerscope._base.errors import LayerscopeError
from layerscope._records import Change, Check, Comparison, LayerChange, Model, Ratio, Run

TOTALS = ("params", "buffers", "macs", "flops", "weight_bytes", "peak_activation_bytes")
MEASURED = ("file_bytes", "peak_memory_bytes", "gpu_memory_bytes", "load_us")
REGRESSIONS = ("latency", "macs", "params", "memory")
ANY = "any"
"""In limits, stands for those that both sides know, but for memory: a faster model often takes
a little more, so that is held only where it is named."""

# A layer's time is listed when it moves by this share of itself, and this share of the whole.
_OWN_SHARE, _WHOLE_SHARE = 0.2, 0.01
_PREDICTED = "predicted latency"


class Side(NamedTuple):
    model: Model
    run: Run | None = None

    @property
    def error(self) -> str | None:
        return self.model.error or (self.run.error if self.run else None)


def build_comparison(a: Side, b: Side, latency: Ratio | None) -> Comparison:
    before, after = _figures(a), _figures(b)
    if before["latency_us"] and after["latency_us"]:
        del before["kernel_sum_us"]
    totals = (Change(name, before[name], after[name]) for name in before)
    return Comparison(
        a.model.name,
        b.model.name,
        tuple(change for change in totals if (change.before, change.after) != (None, None)),
        _operator_changes(a.model, b.model),
        tuple(_layer_changes(a, b)),
        latency,
    )


def _figures(side: Side) -> dict[str, float | None]:
    totals, run = asdict(side.model.totals), side.run
    measured = {name: getattr(run, name, None) for name in MEASURED}
    return (
        {name: totals[name] for name in TOTALS}
        | measured
        | {"kernel_sum_us": run.kernel_sum_us if run and not run.partial else None}
        | {"latency_us": run.total_us if run else None}
        | {"predicted_us": side.model.prediction.latency_us if side.model.prediction else None}
    )


def _operator_changes(a: Model, b: Model) -> tuple[Change, ...]:
    """Two frameworks spell their operators differently, so there the kinds are counted."""
    if not (a.operators and b.operators):
        return ()
    key = "op" if a.framework == b.framework else "kind"
    before, after = (Counter(getattr(op, key) for op in model.operators) for model in (a, b))
    changes = (
        Change(op, before[op], after[op]) for op in before | after if before[op] != after[op]
    )
    return tuple(sorted(changes, key=lambda c: (-abs(after[c.name] - before[c.name]), c.name)))


def _layer_changes(a: Side, b: Side) -> Iterator[LayerChange]:
    """By each layer's own figures, so that a change is listed once. Nothing if no name matches."""
    before, after = _layer_figures(a), _layer_figures(b)
    if not (before.keys() & after.keys()) - {""}:
        return
    whole_us = sum(figures.get("time_us", 0) for figures in before.values())
    for path in before | after:
        old, new = before.get(path), after.get(path)
        if old is None or new is None:
            figures = {name: value for name, value in (old or new or {}).items() if value}
            changes = [Change(n, *((v, None) if old else (None, v))) for n, v in figures.items()]
        else:
            shared = (Change(name, old[name], new[name]) for name in old if name in new)
            changes = [change for change in shared if _is_notable(change, whole_us)]
        if changes:
            status = "added" if old is None else "removed" if new is None else "changed"
            yield LayerChange(path, status, tuple(changes))  # type: ignore[arg-type]


def _layer_figures(side: Side) -> dict[str, dict[str, float]]:
    figures: dict[str, dict[str, float]] = defaultdict(dict)
    for layer in side.model.layers:
        figures[layer.path] = {
            "params": layer.own_params,
            "macs": layer.own_macs,
            "flops": layer.own_flops,
        }
    for kernel in side.run.kernels if side.run else ():
        if kernel.time_us is not None and (kernel.layers or not side.model.layers):
            own = figures[kernel.layers[0] if kernel.layers else kernel.name]
            own["time_us"] = own.get("time_us", 0) + kernel.time_us
    return dict(figures)


def _is_notable(change: Change, whole_us: float) -> bool:
    before, after = change.before or 0, change.after or 0
    if change.name != "time_us":
        return before != after
    return abs(after - before) > max(_OWN_SHARE * before, _WHOLE_SHARE * whole_us)


def parse_regression(limit: str | float | None) -> dict[str, float]:
    """ "5%", the share 0.05, or "latency=5%,macs=0%", as shares by name."""
    if limit is None:
        return {}
    if not isinstance(limit, str) and 0 <= limit < 1:
        return {ANY: limit}
    limits: dict[str, float] = {}
    for entry in str(limit).split(","):
        found = re.fullmatch(r"\s*(?:(\w+)\s*=)?\s*(\d+\.?\d*|\.\d+)\s*%\s*", entry.lower())
        if not found or found[1] not in (None, *REGRESSIONS):
            raise LayerscopeError(
                f"Can't read --max-regression {limit}. Write a percentage, such as 5%, or one for "
                "each figure, such as latency=5%,macs=0%,params=0%,memory=10%."
            )
        name = found[1] or ANY
        limits[name] = min(float(found[2]) / 100, limits.get(name, math.inf))
    return limits


def regression_checks(
    a: Side, b: Side, latency: Ratio | None, limits: Mapping[str, float]
) -> list[Check]:
    """Hold B to the limits. It fails if a named figure is unknown, or if none is known."""
    if limits and (error := b.error) and not a.error:
        return [
            Check("regression", b.model.name, False, f"it worked before and fails now: {error}")
        ]
    checks = []
    for name in REGRESSIONS:
        limit = limits.get(name, None if name == "memory" else limits.get(ANY))
        label, before, after = _held_figure(name, a, b)
        is_lost = before is not None and after is None and name == "latency" and b.run is not None
        if limit is None or (None in (before, after) and name not in limits and not is_lost):
            continue
        if before is None or after is None:
            passed, message = False, f"{name} is not known on both sides"
        elif name == "latency" and latency:
            checks.append(_check_latency(b.model.name, latency, limit))
            continue
        elif label in ("macs", _PREDICTED) and (a.model.uncounted or b.model.uncounted):
            passed, message = False, f"{label} is only a lower bound: operators are uncounted"
        else:
            passed = after <= before * (1 + limit + 1e-12)
            message = f"{label} {_moved(before, after)}, {_against(passed, limit)}"
        checks.append(Check(f"regression:{name}", b.model.name, passed, message))
    if limits and not checks:
        return [Check("regression", b.model.name, False, "the two sides share no figure to hold")]
    return checks


def _held_figure(name: str, a: Side, b: Side) -> tuple[str, float | None, float | None]:
    before, after = _figures(a), _figures(b)
    key = {"latency": "latency_us", "memory": "peak_memory_bytes"}.get(name, name)
    sources = {side.model.prediction and side.model.prediction.source for side in (a, b)}
    if name == "latency" and not (a.run or b.run) and len(sources) == 1 and None not in sources:
        return _PREDICTED, before["predicted_us"], after["predicted_us"]
    if name == "latency" and not (before[key] and after[key]):  # some logs print no total
        return "latency (sum of the kernels)", before["kernel_sum_us"], after["kernel_sum_us"]
    if name != "memory":
        return name, before[key], after[key]
    if before[key] and after[key]:
        return "memory (measured peak)", before[key], after[key]
    first, second = estimate(a.model), estimate(b.model)
    return f"memory ({second})", first.total, second.total


def _check_latency(subject: str, ratio: Ratio, limit: float) -> Check:
    """Fail only on a rise that noise can't explain, and pass only if noise can't hide one."""
    failed = ratio.value > 1 + limit and ratio.verdict == "slower"
    conclusive = failed or ratio.high <= 1 + limit
    moved = f"latency {_moved(1, ratio.value)} ({ratio.low:.2f}x to {ratio.high:.2f}x)"
    unclear = f"so these timings can't tell whether it is within the limit of +{100 * limit:g}%"
    message = f"{moved}, {_against(not failed, limit) if conclusive else unclear}"
    return Check("regression:latency", subject, not failed, message, conclusive=conclusive)


def _moved(before: float, after: float) -> str:
    if before == after:
        return "is unchanged"
    share = f"by {units.percent(abs(after / before - 1))}" if before else "from nothing"
    return f"{'rose' if after > before else 'fell'} {share}"


def _against(passed: bool, limit: float) -> str:
    return f"{'within' if passed else 'over'} the limit of +{100 * limit:g}%"
