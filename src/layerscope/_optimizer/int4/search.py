"""Gives the weights 4 bits. Where that costs too much accuracy, the worst layers get more."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from layerscope._base import progress, units
from layerscope._base.errors import RunError
from layerscope._onnx.quantization.blocks import Rounded
from layerscope._optimizer.accuracy import AccuracyMeter
from layerscope._optimizer.accuracy_limit import AccuracyLimit
from layerscope._optimizer.candidates import CandidateFile, CandidateStore
from layerscope._optimizer.int4 import tasks
from layerscope._optimizer.int8.layers import find_paths, match_layers
from layerscope._optimizer.options import OptimizeOptions
from layerscope._optimizer.search import Result
from layerscope._optimizer.steps import Int4
from layerscope._optimizer.timing import Timer
from layerscope._records import LayerPrecision
from layerscope._request import Dataset, Feeds

_ROUNDING_SAMPLES, _ROUNDING_BYTES = 64, 150 * 10**6
_RANKING_SAMPLES, _RANKING_TOKENS = 8, 96
_RUNTIME_SPECIFIC = (
    "The 4-bit weights need ONNX Runtime's MatMulNBits operator, which is not standard ONNX. "
    "Other runtimes may refuse the file."
)


class _Mix(NamedTuple):
    """The layers with 8 bits, and those that stay in float. All others have 4 bits."""

    wide: frozenset[str] = frozenset()
    floats: frozenset[str] = frozenset()


def find_best_int4(
    store: CandidateStore,
    base: CandidateFile,
    options: OptimizeOptions,
    timer: Timer,
    meter: AccuracyMeter | None,
    calibration: Dataset | None,
) -> Result:
    """Quantise `base`, even if that is slower. `base` wins only if no mix is within the limit."""
    try:
        search = _Search(store, base, options)
        if meter and not calibration:  # the search can't score what the rounding was fitted to
            count = meter.search_part.count() // (2 if meter.has_limit else 1)
            calibration = meter.take_from_search(min(count, _ROUNDING_SAMPLES))
        if calibration and calibration.count() and store.deadline.allows_step():
            search.round_weights(calibration)
        winner = search.choose(meter) if meter and meter.has_limit else search.make(_Mix())
    except RunError as error:
        store.leave_out(Int4(), "failed", str(error))
        return Result(base)
    if winner is None:
        return Result(base)
    if len(search.mixes) > 1 and store.deadline.allows_step():  # to show the whole trade-off
        timer.time_once(search.mixes)
    timer.race([winner], store.original)
    if not timer.run(winner):
        timer.time_once([winner])
    if timer.failed(winner):
        return Result(base)
    return Result(winner, search.describe_layers(winner), (_RUNTIME_SPECIFIC, *search.notes))


class _Search:
    def __init__(
        self, store: CandidateStore, base: CandidateFile, options: OptimizeOptions
    ) -> None:
        self._store, self._base = store, base
        self._paths = find_paths(store.load(base))
        self._kept = frozenset(match_layers(options.keep_float, self._paths))
        self._sizes = store.child.call(tasks.count_weights, base.path)
        self._errors: dict[str, float] = {}
        self._rounded: Rounded = {}
        self.mixes: dict[CandidateFile, _Mix] = {}
        self.notes: tuple[str, ...] = ()

    def round_weights(self, dataset: Dataset) -> None:
        size = sum(array.nbytes for array in next(iter(dataset)).feeds.values())
        count = max(min(_ROUNDING_BYTES // size, _ROUNDING_SAMPLES), 1)
        samples, store = self._store.read_feeds(dataset, count), self._store
        progress.step(f"Rounding the weights to suit {units.plural(len(samples), 'sample')}")
        self._rounded = store.child.call(tasks.round_file, self._base.path, samples, store.folder)

    def make(self, mix: _Mix) -> CandidateFile | None:
        parts = [(mix.wide, "in 8 bits"), (mix.floats, "in float")]
        words = [f"{units.plural(len(layers), 'layer')} {how}" for layers, how in parts if layers]
        step = Int4(dict.fromkeys(mix.wide, 8), self._kept | mix.floats, self._rounded)
        made = self._store.derive(self._base, [step], ", ".join([step.name, *words]))
        if not (made and made.passed):
            return None
        self.mixes[made] = mix
        return made

    def choose(self, meter: AccuracyMeter) -> CandidateFile | None:
        """Return the smallest mix that is within the limit, on the search's samples and others."""
        limit = AccuracyLimit(meter, self._store.deadline)
        winner = limit.confirm(self._within_limit(limit))
        self.notes = limit.notes
        return winner

    def _within_limit(self, limit: AccuracyLimit) -> Iterator[CandidateFile]:
        """Yield mixes that hold on the search's samples, each more careful than the last."""
        if (smallest := self.make(_Mix())) is None:
            return
        if limit.holds(smallest):
            yield smallest
        layers = frozenset(self._sizes) - self._kept
        widest = self.make(_Mix(layers))
        is_enough = widest is not None and limit.holds(widest)
        has_time = self._store.deadline.allows_step()
        order = self._order_by_harm(limit.meter.search_part) if has_time else []
        if is_enough and widest:
            yield from self._bisect([_Mix(worst) for worst in order[:-1]], limit)
            yield widest
        else:
            yield from self._bisect([_Mix(layers - worst, worst) for worst in order[:-1]], limit)

    def _order_by_harm(self, part: Dataset) -> list[frozenset[str]]:
        """Return ever larger sets of layers. Each removes the most error for the bytes it adds."""
        progress.step(f"Ranking {units.plural(len(self._sizes), 'layer')} by their error")
        samples = _limit_tokens(self._store.read_feeds(part, _RANKING_SAMPLES))
        errors = self._store.child.call(
            tasks.rank_weights, self._base.path, self._rounded, samples, self._store.folder
        )
        self._errors = {name: error for names, error in errors.items() for name in names}
        order = sorted(errors, key=lambda names: -(errors[names] ** 2) / self._sizes[names[0]])
        groups = filter(None, (frozenset(names) - self._kept for names in order))
        return list(accumulate(groups, lambda worst, more: worst | more))

    def _bisect(self, ladder: Sequence[_Mix], limit: AccuracyLimit) -> list[CandidateFile]:
        """Return the mixes that held, the smallest first. The `ladder` starts with the smallest."""
        mixes, total = ladder[::-1], sum(self._sizes.values())
        saved = [total - sum(self._sizes[name] for name in m.floats or m.wide) for m in mixes]
        return limit.bisect(saved, lambda index: self.make(mixes[index]))

    def describe_layers(self, winner: CandidateFile) -> tuple[LayerPrecision, ...]:
        wide, floats = self.mixes[winner]

        def describe(name: str) -> LayerPrecision:
            path, error = self._paths.get(name, name), self._errors.get(name)
            if name in self._kept:
                return LayerPrecision(name, path, "float32", "requested", error)
            if name in wide or name in floats:
                precision = "int8" if name in wide else "float32"
                return LayerPrecision(name, path, precision, "accuracy", error)
            return LayerPrecision(name, path, "int4", None, error)

        return tuple(map(describe, self._sizes))


def _limit_tokens(samples: Sequence[Feeds]) -> Sequence[Feeds]:
    """Every layer takes a run of every sample, so use few tokens where there are any."""
    lengths = [feeds["input_ids"].size if "input_ids" in feeds else 1 for feeds in samples]
    order = sorted(range(len(samples)), key=lambda index: abs(lengths[index] - _RANKING_TOKENS / 2))
    totals = accumulate((lengths[index] for index in order), initial=0)
    return [
        samples[i] for i, before in zip(order, totals, strict=False) if before < _RANKING_TOKENS
    ]
