"""Which candidates to make, and which of them wins. The caller brings the clock.

All that pass are timed once. The promising ones, and combinations of what paid, are then timed
again in fresh processes, so that a candidate which was only lucky does not win.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from layerscope._analysis.ratio import latency_ratio, merge_runs
from layerscope._onnx.rewrites import REWRITES
from layerscope._optimizer.candidates import ORIGINAL, CandidateStore, Entry
from layerscope._optimizer.engines import OWN
from layerscope._optimizer.options import OptimizeOptions
from layerscope._optimizer.steps import PRECISIONS
from layerscope._records import Ratio, Run

PROMISING = 0.97
"""A rewrite that takes this share of the time or less is combined with the others that do."""
MAX_SLOWDOWN = 1.3
"""A candidate that takes this many times the fastest one's time is not timed again."""
MAX_LOSSY_ERROR = 0.5
"""A lower precision with a relative error beyond this is refused, unless `--apply` names it."""

Clock = Callable[[Sequence[Entry], bool], list[list[Run]]]
"""Times candidates in turn, briefly or (True) thoroughly. Gives each a run for every process."""


class TimingRound:
    """Candidates that were timed side by side."""

    def __init__(self, entries: Iterable[Entry], clock: Clock, thorough: bool) -> None:
        distinct: dict[Path, Entry] = {}
        for entry in entries:
            distinct.setdefault(entry.path, entry)
        self._runs = dict(zip(distinct, clock(list(distinct.values()), thorough), strict=True))

    def run(self, entry: Entry) -> Run | None:
        return merge_runs(self._runs[entry.path]) if entry.path in self._runs else None

    def failed(self, entry: Entry) -> bool:
        return any(run.error for run in self._runs.get(entry.path, ()))

    def ratio(self, a: Entry, b: Entry) -> Ratio | None:
        return latency_ratio(self._runs.get(a.path, ()), self._runs.get(b.path, ()))

    def time(self, entry: Entry) -> float:
        """Infinite where there is none."""
        run = self.run(entry)
        return run.total_us if run and run.total_us and not run.error else float("inf")

    def is_slower(self, entry: Entry, than: Entry) -> bool:
        if ratio := self.ratio(than, entry):
            return ratio.verdict == "slower"
        return self.time(entry) > 1.1 * self.time(than)  # a runner that prints only a mean

    def best(self, entries: Sequence[Entry]) -> Entry:
        """Of those that no other is measurably faster than, the smallest.

        int8 was asked for, so it wins a tie. Of equally small ones the earliest wins, unless a
        later one looks faster; the original gives way to no such look.
        """
        able = [entry for entry in entries if not self.failed(entry)] or entries
        tied = [entry for entry in able if not any(self.is_slower(entry, other) for other in able)]
        first = min(tied or able, key=_preference)
        equals = [entry for entry in tied if _preference(entry) == _preference(first)]
        fastest = min(equals, key=self.time, default=first)
        better = self.time(fastest) < PROMISING * self.time(first)
        return fastest if better and first.name != ORIGINAL else first


def _preference(entry: Entry) -> tuple[bool, int]:
    return "int8" not in entry.steps, entry.nodes or 0


def search(
    shop: CandidateStore, wishes: OptimizeOptions, clock: Clock
) -> tuple[Entry, list[TimingRound]]:
    """The winner, and the heats with the most thorough first."""
    original, first = shop.entries[0], _first_heat(shop, wishes, clock)
    eligible = _eligible(shop.entries, wishes, [first])
    finalists = _finalists(eligible, first)
    if all(entry.path == original.path for entry in finalists):
        return original, [first]
    final = TimingRound([original, *finalists], clock, True)
    eligible = _eligible(shop.entries, wishes, [first, final])
    if standing := [entry for entry in eligible if final.run(entry)]:
        return final.best(standing), [final, first]
    return first.best(eligible or [original]), [final, first]  # the target ran no finalist


def _first_heat(shop: CandidateStore, wishes: OptimizeOptions, clock: Clock) -> TimingRound:
    """Times each engine and each rewrite alone, and makes the combinations that this suggests."""
    original = shop.entries[0]
    cleaned = _passed({name: shop.attempt(original, name) for name in wishes.engines})
    base = cleaned.get(OWN, original)
    names = REWRITES if OWN in wishes.engines else wishes.rewrites
    singles = _passed({name: shop.attempt(base, wanted=[name]) for name in names})
    heat = TimingRound((entry for entry in shop.entries if entry.passed), clock, False)
    best = heat.best([original, *cleaned.values()])
    forced = [name for name in singles if name in wishes.rewrites]
    paying = [name for name in singles if heat.time(singles[name]) < PROMISING * heat.time(base)]
    harmless = [name for name in singles if not heat.is_slower(singles[name], base)]
    for steps in _combinations(wishes, forced, paying, harmless):
        # Another engine may have respelled a pattern, or be at odds with the quantiser.
        for start in dict.fromkeys((base if best is original else best, base)):
            entry = shop.attempt(start, wanted=steps)
            if entry and entry.passed and {*steps} & {*wishes.required} <= {*entry.steps}:
                break
    return heat


def _passed(attempts: Mapping[str, Entry | None]) -> dict[str, Entry]:
    return {name: entry for name, entry in attempts.items() if entry and entry.passed}


def _combinations(
    wishes: OptimizeOptions, forced: list[str], paying: list[str], harmless: list[str]
) -> list[tuple[str, ...]]:
    """A small gain shows only once the large ones are made, hence the try with all the harmless."""
    always = [*wishes.replace, *forced]
    tail = ["fp16"] * wishes.fp16
    lists = [[*always, *paying, *tail]]
    if paying and not (wishes.int8 or wishes.fp16):
        lists.append([*always, *paying, *harmless])
    if wishes.replace or wishes.fp16:  # should a rewrite spoil them
        lists.append([*always, *tail])
    if wishes.int8:
        lists += [[*always, "int8"], [*always, *paying, "int8"]]
    return list(dict.fromkeys(tuple(dict.fromkeys(steps)) for steps in lists if steps))


def exceeds_error_limit(entry: Entry, wishes: OptimizeOptions) -> bool:
    lowered = any(step in entry.steps and step not in wishes.apply for step in PRECISIONS)
    return lowered and not wishes.replace and (entry.outcome.relative_error or 0) > MAX_LOSSY_ERROR


def _eligible(
    entries: Sequence[Entry], wishes: OptimizeOptions, heats: Sequence[TimingRound]
) -> list[Entry]:
    """Those that have as many of the required steps as any has."""
    sound = [entry for entry in entries if entry.passed and not exceeds_error_limit(entry, wishes)]
    sound = [entry for entry in sound if not any(heat.failed(entry) for heat in heats)]
    counts = [len({*wishes.required} & {*entry.steps}) for entry in sound]
    return [entry for entry, count in zip(sound, counts, strict=True) if count == max(counts)]


def _finalists(entries: Sequence[Entry], heat: TimingRound) -> list[Entry]:
    """The smallest, those faster than all smaller ones, and those that are not timed yet."""
    timed = sorted((entry for entry in entries if heat.run(entry)), key=_preference)
    records = timed[:1]
    for entry in timed:
        if heat.time(entry) < heat.time(records[-1]):
            records.append(entry)
    close = [one for one in records[1:] if heat.time(one) <= MAX_SLOWDOWN * heat.time(records[-1])]
    return [*records[:1], *close, *(entry for entry in entries if not heat.run(entry))]
