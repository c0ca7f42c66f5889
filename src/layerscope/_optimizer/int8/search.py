"""Chooses the layers to quantise: first by their time, and then by the accuracy that they cost."""

from collections.abc import Iterator, Sequence

from layerscope._base.errors import RunError
from layerscope._optimizer.accuracy import AccuracyMeter
from layerscope._optimizer.accuracy_limit import AccuracyLimit
from layerscope._optimizer.candidates import CandidateFile, CandidateStore
from layerscope._optimizer.int8.plans import MIN_SAVING, PlanMaker
from layerscope._optimizer.options import OptimizeOptions
from layerscope._optimizer.search import Result
from layerscope._optimizer.steps import Quantize
from layerscope._optimizer.timing import Timer
from layerscope._records import FloatReason, LayerPrecision
from layerscope._request import Dataset, Feeds

_CALIBRATION_SAMPLES, _CALIBRATION_US = (16, 64), 2e6
_RANKING_SAMPLES, _RANKING_US = (2, 16), 8e6
"""The least and the most samples, and the inference time that decides between them."""
_CLEAR_LEAD = 0.9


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
        if Quantize() in options.required or store.deadline.allows_step():
            result = _Search(store, base, options, timer, calibration).run(meter)
            if result.winner is not base or not store.deadline.reached:
                return result
        store.leave_out(Quantize(), "skipped", "the time limit was reached")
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

    def run(self, meter: AccuracyMeter | None) -> Result:
        limit = AccuracyLimit(meter, self._store.deadline) if meter else None
        winner = self._search_by_accuracy(limit) if limit else self._search_by_speed()
        notes = limit.notes if limit else ()
        if winner in self._plans:
            notes += (_describe_bits(self._maker.weight_bits),)
        has_plan = winner in self._plans or winner is self._base
        layers = self._describe_layers(self._plans.get(winner, frozenset())) if has_plan else ()
        return Result(winner, layers, notes)

    def _search_by_speed(self) -> CandidateFile:
        """Time the whole model in int8 against plans that leave its slower layers in float."""
        samples = self._read_samples(self._calibration, None)
        step = Quantize(samples=samples, keep_float=frozenset(self._maker.kept))
        whole = self._store.derive(self._maker.prepared, [step])
        entrants = [whole] if whole and whole.passed else []
        if not self._forced or all(candidate.exceeds_error_limit for candidate in entrants):
            self._make_plans(self._calibration)
        entrants += self._plans
        entrants = [c for c in entrants if not c.exceeds_error_limit] or entrants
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

    def _search_by_accuracy(self, limit: AccuracyLimit) -> CandidateFile:
        self._make_plans(self._calibration or limit.meter.search_part)
        if (fastest := self._race(list(self._plans))) is None:
            return self._base
        self._fastest = self._plans[fastest]
        winner = limit.confirm(self._find_within(limit, fastest), lambda c: bool(self._race([c])))
        untimed = [candidate for candidate in self._plans if not self._timer.run(candidate)]
        if untimed and self._store.deadline.allows_step():  # to show the whole trade-off
            self._timer.time_once(untimed)
        return winner or self._base

    def _make_plans(self, calibration: Dataset | None) -> None:
        count = self._count(_CALIBRATION_SAMPLES, _CALIBRATION_US)
        self._maker.calibrate(self._read_samples(calibration, count))
        if not self._forced:
            self._plans = self._maker.make_fast_plans()
        elif made := self._maker.make(self._maker.macs):
            self._plans = {made: frozenset(self._maker.macs)}

    def _race(self, plans: Sequence[CandidateFile]) -> CandidateFile | None:
        """Return the fastest plan. Accuracy is given up only for a gain beyond the noise."""
        timer, base = self._timer, self._base
        timer.race(plans if self._forced else [base, *plans], base)
        if plans and not any(map(timer.run, plans)):  # after the time limit
            timer.time_once([base, *plans])
        if not (leaders := timer.leaders(plans)):
            return None
        best = timer.fastest(leaders)
        ratio = timer.ratio(base, best)  # on a noisy machine even a large gain may get no verdict
        is_faster = timer.is_slower(base, best) or (ratio is not None and ratio.value < _CLEAR_LEAD)
        return best if is_faster or self._forced else None

    def _find_within(self, limit: AccuracyLimit, fastest: CandidateFile) -> Iterator[CandidateFile]:
        """Yield plans that hold on the search's samples, each more careful than the last."""
        if not self._store.deadline.allows_step() or limit.holds(fastest):
            yield fastest  # if time is short, the held-out samples alone decide
        equalized = self._make(self._fastest)  # it is not one pick among many, so not held strictly
        if equalized and limit.holds(equalized, strictly=False):
            yield equalized
        ladder = self._order_by_error(limit.meter.search_part)
        savings = self._maker.savings
        if savings:
            ladder = list(dict.fromkeys(filter(None, map(savings.prune, ladder))))
        yield from limit.bisect(
            [self._maker.predict_saving(layers) for layers in ladder],
            lambda index: self._make(ladder[index]),
            min_gain=MIN_SAVING * self._maker.latency if savings else 0,
        )

    def _order_by_error(self, part: Dataset) -> list[frozenset[str]]:
        """Return ever larger sets of layers. Each adds the least error for the time it saves."""
        layers, saving = self._fastest, self._maker.predict_saving
        if len(layers) < 2 or not self._store.deadline.allows_step():
            return []
        samples = self._read_samples(part, self._count(_RANKING_SAMPLES, _RANKING_US / len(layers)))
        self._errors = self._maker.rank(layers, samples)
        gains = {name: saving(layers) - saving(layers - {name}) for name in layers}
        floor = 1e-3 * max(*gains.values(), 1e-3)
        order = sorted(layers, key=lambda n: (self._errors[n] ** 2 / max(gains[n], floor), n))
        return [frozenset(order[:count]) for count in range(1, len(order))]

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
