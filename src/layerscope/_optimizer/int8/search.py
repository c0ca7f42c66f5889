"""Chooses the layers to quantise: first by their time, and then by the accuracy that they cost."""

from collections.abc import Iterator, Sequence
from itertools import islice

from layerscope._base.errors import RunError
from layerscope._optimizer.accuracy import AccuracyMeter
from layerscope._optimizer.candidates import CandidateFile, CandidateStore
from layerscope._optimizer.int8.plans import PlanMaker
from layerscope._optimizer.options import OptimizeOptions
from layerscope._optimizer.search import Result
from layerscope._optimizer.steps import Quantize
from layerscope._optimizer.timing import Timer
from layerscope._records import FloatReason, LayerPrecision
from layerscope._request import Dataset, Feeds

_CALIBRATION_SAMPLES, _CALIBRATION_US = (16, 128), 2e6
_RANKING_SAMPLES, _RANKING_US = (2, 16), 8e6
"""The least and the most samples, and the inference time that decides between them."""
_CLEAR_LEAD = 0.9
_MAX_BISECTIONS = 4
_MAX_HELD_OUT_TRIES = 3


def find_best_int8(
    store: CandidateStore,
    base: CandidateFile,
    options: OptimizeOptions,
    timer: Timer,
    meter: AccuracyMeter | None,
    calibration: Dataset | None,
) -> Result:
    """Quantise `base`, which still wins if int8 loses. Without a `meter`, only speed decides."""
    try:
        if Quantize() not in options.required and not store.deadline.allows_step():
            store.leave_out(Quantize(), "skipped", "the time limit was reached")
            return Result(base)
        return _Search(store, base, options, timer, calibration).run(meter)
    except RunError as error:
        store.leave_out(Quantize(), "failed", str(error))
        return Result(base)


class _Search:
    def __init__(
        self,
        store: CandidateStore,
        base: CandidateFile,
        options: OptimizeOptions,
        timer: Timer,
        calibration: Dataset | None,
    ) -> None:
        self._store, self._base, self._timer, self._calibration = store, base, timer, calibration
        self._forced = Quantize() in options.required
        self._maker = PlanMaker(store, timer, base, options.keep_float)
        self._plans: dict[CandidateFile, frozenset[str]] = {}
        self._fastest: frozenset[str] = frozenset()
        self._errors: dict[str, float] = {}
        self._too_close: list[CandidateFile] = []
        self._notes: list[str] = []

    def run(self, meter: AccuracyMeter | None) -> Result:
        winner = self._search_by_accuracy(meter) if meter else self._search_by_speed()
        for candidate in (c for c in self._too_close if c is not winner and c.passed):
            candidate.refuse("its drop in the search was too close to the limit")
        untimed = [c for c in self._plans if meter and not self._timer.run(c)]
        if untimed and self._store.deadline.allows_step():  # to show the whole trade-off
            self._timer.time_once(untimed)
        if winner in self._plans:
            self._notes.append(_describe_bits(self._maker.weight_bits))
        has_plan = winner in self._plans or winner is self._base
        layers = self._describe_layers(self._plans.get(winner, frozenset())) if has_plan else ()
        return Result(winner, layers, tuple(self._notes))

    def _search_by_speed(self) -> CandidateFile:
        """Time the whole model in int8 against plans that leave its slower layers in float."""
        samples = self._read_samples(self._calibration, None)
        step = Quantize(samples=samples, keep_float=frozenset(self._maker.kept))
        whole = self._store.derive(self._maker.prepared, [step])
        entrants = [whole] if whole and whole.passed else []
        if not (self._forced and entrants):
            count = self._count(_CALIBRATION_SAMPLES, _CALIBRATION_US)
            self._maker.calibrate(self._read_samples(self._calibration, count))
            self._make_plans()
        entrants += self._plans
        self._timer.race(entrants if self._forced else [self._base, *entrants], self._base)
        if not self._forced:
            entrants = [c for c in entrants if self._timer.run(c) and not self._loses(c)]
        leaders = self._timer.leaders(entrants) or [c for c in entrants if not self._timer.run(c)]
        close = self._timer.near_fastest(leaders)
        winner = min(close, key=lambda candidate: candidate.file_bytes or 0, default=self._base)
        self._fastest = self._plans.get(winner, frozenset())
        return winner

    def _loses(self, candidate: CandidateFile) -> bool:
        is_faster = self._timer.is_slower(self._base, candidate)
        return not is_faster and self._timer.costs_more(candidate, self._base)

    def _search_by_accuracy(self, meter: AccuracyMeter) -> CandidateFile:
        count = self._count(_CALIBRATION_SAMPLES, _CALIBRATION_US)
        self._maker.calibrate(self._read_samples(self._calibration or meter.search_part, count))
        self._make_plans()
        if (fastest := self._race(list(self._plans))) is None:
            return self._base
        self._fastest = self._plans[fastest]
        for candidate in islice(self._within_limit(fastest, meter), _MAX_HELD_OUT_TRIES):
            if self._race([candidate]) is None:
                continue
            if (check := meter.check(candidate, candidate.name)).passed:
                return candidate
            candidate.refuse(f"on the held-out samples, {check.message}")
            self._notes.append(
                "A faster plan failed on the held-out samples and was dropped, so their accuracy "
                "may be slightly too high."
            )
        return self._base

    def _make_plans(self) -> None:
        if not self._forced:
            self._plans = self._maker.make_fast_plans()
        elif made := self._maker.make(self._maker.macs):
            self._plans = {made: frozenset(self._maker.macs)}

    def _race(self, plans: Sequence[CandidateFile]) -> CandidateFile | None:
        """Return the fastest plan. Accuracy is given up only for a gain beyond the noise."""
        timer, base = self._timer, self._base
        timer.race(plans if self._forced else [base, *plans], base)
        if self._forced:
            return next((plan for plan in plans if not timer.failed(plan)), None)
        best = timer.fastest(leaders) if (leaders := timer.leaders(plans)) else None
        is_faster = best and (timer.is_slower(base, best) or self._clearly_leads(best))
        return best if is_faster else None

    def _clearly_leads(self, plan: CandidateFile) -> bool:
        """On a noisy machine even a large gain may get no verdict."""
        ratio = self._timer.ratio(self._base, plan)
        return ratio is not None and ratio.value < _CLEAR_LEAD

    def _within_limit(
        self, fastest: CandidateFile, meter: AccuracyMeter
    ) -> Iterator[CandidateFile]:
        """Yield plans that hold on the search's samples, each more careful than the last.

        Picking the best of several plans favours a lucky one. So a plan must hold by one standard
        error, unless it is the most exact form of the fastest layers, or no other is left.
        """
        if self._holds(fastest, meter, strictly=True):
            yield fastest
        equalized = self._make(self._fastest)
        if equalized and self._holds(equalized, meter, strictly=False):
            yield equalized
        ladder = self._order_by_error(meter.search_part)
        while ladder and (found := self._bisect(ladder, meter)):
            yield found[0]
            ladder = ladder[: ladder.index(found[1]) * 3 // 4]
        yield from [candidate for candidate in self._too_close if candidate.passed]

    def _holds(self, candidate: CandidateFile, meter: AccuracyMeter, strictly: bool) -> bool:
        if not self._store.deadline.allows_step() and not self._forced:
            return False
        drop = meter.search_drop(candidate)
        if drop.value + strictly * drop.standard_error <= meter.max_drop + 1e-12:
            return True
        if drop.value > meter.max_drop + 1e-12:
            candidate.refuse(
                f"its drop of {100 * drop.value:.2g} points in the search is too large"
            )
        else:
            self._too_close.append(candidate)
        return False

    def _order_by_error(self, part: Dataset) -> list[frozenset[str]]:
        """Return ever larger sets of layers. Each adds the least error for the time it saves."""
        layers, savings = self._fastest, self._maker.savings
        if len(layers) < 2 or not self._store.deadline.allows_step():
            return []
        samples = self._read_samples(part, self._count(_RANKING_SAMPLES, _RANKING_US / len(layers)))
        self._errors = self._maker.rank(layers, samples)
        gains = {n: savings.marginal(n, layers) if savings else self._maker.macs[n] for n in layers}
        floor = 1e-3 * max(*gains.values(), 1e-3)
        order = sorted(layers, key=lambda n: (self._errors[n] ** 2 / max(gains[n], floor), n))
        return [frozenset(order[:count]) for count in range(1, len(order))]

    def _bisect(
        self, ladder: Sequence[frozenset[str]], meter: AccuracyMeter
    ) -> tuple[CandidateFile, frozenset[str]] | None:
        """Find the largest set that holds. Each try halves the MACs that are still in doubt."""
        sizes = [sum(self._maker.macs[name] for name in layers) for layers in ladder]
        low, high, found = 0, len(ladder), None
        savings = self._maker.savings
        for _ in range(_MAX_BISECTIONS):
            if low == high or not self._store.deadline.allows_step():
                break
            middle = ((sizes[low - 1] if low else 0) + sizes[high - 1]) / 2
            index = min(range(low, high), key=lambda index: abs(sizes[index] - middle))
            layers = savings.prune(ladder[index]) if savings else ladder[index]
            made = self._make(layers)
            if not layers or (made and self._holds(made, meter, strictly=True)):
                low, found = index + 1, (made, ladder[index]) if made else found
            else:
                high = index
        return found

    def _make(self, layers: frozenset[str]) -> CandidateFile | None:
        if made := self._maker.make(layers, equalize=True):
            self._plans[made] = layers
        return made

    def _count(self, limits: tuple[int, int], budget_us: float) -> int:
        return min(max(int(budget_us / self._maker.latency), limits[0]), limits[1])

    def _read_samples(self, dataset: Dataset | None, count: int | None) -> list[Feeds]:
        return self._store.read_feeds(dataset, count) if dataset else []

    def _describe_layers(self, chosen: frozenset[str]) -> tuple[LayerPrecision, ...]:
        maker = self._maker
        return tuple(
            LayerPrecision(
                name=op.name,
                path=maker.paths.get(op.name, op.name),
                precision="int8" if op.name in chosen else "float32",
                reason=None if op.name in chosen else self._why_float(op.name),
                error=self._errors.get(op.name),
                saving_us=maker.measured_saving(op.name),
            )
            for op in maker.layers
        )

    def _why_float(self, layer: str) -> FloatReason:
        if layer in self._maker.kept:
            return "requested"
        if layer not in self._maker.macs:
            return "uncalibrated"
        return "accuracy" if layer in self._fastest else "speed"


def _describe_bits(bits: int) -> str:
    if bits == 8:
        return (
            "The weights have 8 bits, which this target multiplies correctly. An x86 processor "
            "without VNNI does not: for one of those, optimise on it."
        )
    return (
        "The weights keep to 7 bits, because this target saturates with 8 or could not be tested."
    )
