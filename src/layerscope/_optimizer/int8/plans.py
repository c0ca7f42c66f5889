"""Makes int8 candidates from one float candidate, and finds which layers are faster in int8."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from math import inf

from layerscope import _readers
from layerscope._base import progress, units
from layerscope._base.errors import LayerscopeError
from layerscope._onnx.quantization.plan import Plan, Scheme
from layerscope._optimizer.candidates import CandidateFile, CandidateStore
from layerscope._optimizer.int8 import tasks
from layerscope._optimizer.int8.layers import find_paths, match_layers
from layerscope._optimizer.int8.saturation import find_weight_bits
from layerscope._optimizer.int8.savings import LayerTimes, Profile, Savings
from layerscope._optimizer.steps import Quantize
from layerscope._optimizer.timing import Timer
from layerscope._request import Feeds

_PROFILED_RUNS = 10
_EDGE_FACTORS = (2.5, 1.0, 0.4)
"""The cost of a conversion depends on its neighbours, so a plan is made for each of these.

Of two plans that save about the same, the earlier is kept. It has fewer layers, and so less error.
"""
_HEAVY_MACS, _HEAVY_FAN_IN = 3_000_000, 96
"""A layer with this much work, in all and for each output, usually gains more than its edges cost.

A noisy profile can hide that, so the heavy layers are always one of the plans.
"""
MIN_SAVING = 0.02
"""The share of the latency below which a saving is not worth another candidate."""


class PlanMaker:
    """Calibrates a float candidate once, and then writes any plan for it.

    Without samples, only matrix multiplications can be quantised, and only dynamically.
    """

    def __init__(
        self, store: CandidateStore, timer: Timer, base: CandidateFile, keep_float: Sequence[str]
    ) -> None:
        self._store, self._timer, self._base = store, timer, base
        self.prepared = replace(base, path=store.new_path(), execution=None)
        self.topology = store.child.call(tasks.prepare_file, base.path, self.prepared.path)
        self.layers = [op for op in self.topology.operators if op.kind != "link"]
        self.paths = find_paths(store.load(self.prepared))
        self.kept = match_layers(keep_float, self.paths)
        self.latency = timer.latency(base)
        self.macs: dict[str, int] = {}
        self.savings: Savings | None = None
        self.weight_bits = 7
        self._matmul_scheme: Scheme = "dynamic"
        self._layer_times = LayerTimes({op.name for op in self.layers})
        self._made: dict[tuple[frozenset[str], Scheme, bool], CandidateFile | None] = {}

    def calibrate(self, samples: Sequence[Feeds]) -> None:
        """Record the ranges and sizes of the tensors. This fills `macs` with the usable layers."""
        count = units.plural(len(samples), "sample")
        progress.step(f"Calibrating on {count}" if samples else "Finding the sizes of the tensors")
        store, timer = self._store, self._timer
        found = store.child.call(tasks.calibrate_file, self.prepared.path, samples or [store.feeds])
        self._elements = {name: stats.elements for (name, _), stats in found.items()}
        self._calibration = found if samples else {}
        self.macs = {
            op.name: op.fan_in * self._elements[op.output]
            for op in self.layers
            if op.name not in self.kept
            and self._elements.keys() >= {op.output, *op.inputs}
            and (samples or op.kind == "matmul")
        }
        if self.macs:
            progress.step("Testing whether the target takes 8-bit weights")
            with progress.details():
                self.weight_bits = find_weight_bits(
                    timer.target, store.folder, timer.schedule.timeout
                )

    def plan(self, layers: Collection[str], equalize: bool) -> Plan:
        schemes: dict[str, Scheme] = {
            op.name: "static" if op.kind == "conv" else self._matmul_scheme
            for op in self.layers
            if op.name in layers
        }
        return Plan(schemes, self.weight_bits, equalize, self.kept)

    def make(self, layers: Iterable[str], equalize: bool = False) -> CandidateFile | None:
        """Return the candidate with these layers in int8, or None if it does not pass."""
        chosen = frozenset(layers)
        key = (chosen, self._matmul_scheme, equalize)
        if chosen and key not in self._made:
            name = f"int8 in {len(chosen)} of {len(self.layers)} layers"
            name += ", static" * (self._matmul_scheme == "static") + ", equalised" * equalize
            step = Quantize(self.plan(chosen, equalize), self._calibration)
            self._made[key] = self._store.derive(self.prepared, [step], name)
        made = self._made.get(key)
        return made if made and made.passed else None

    def make_fast_plans(self) -> dict[CandidateFile, frozenset[str]]:
        """Measure what each layer saves, and make the few plans that may be the fastest."""
        everything = frozenset(self.macs)
        if (savings := self._measure_savings()) is None:
            return {}
        choices = [everything]
        for factor in _EDGE_FACTORS:
            layers = replace(savings, edge_us=factor * savings.edge_us).prune(everything)
            gaps = (abs(savings.net(layers) - savings.net(other)) for other in choices)
            if min(gaps) > MIN_SAVING * self.latency:
                choices.append(layers)
        wide = (op.name for op in self.layers if op.fan_in >= _HEAVY_FAN_IN)
        choices.append(frozenset(name for name in wide if self.macs.get(name, 0) > _HEAVY_MACS))
        return {made: layers for layers in choices if (made := self.make(layers))}

    def predict_saving(self, layers: Collection[str]) -> float:
        """Return microseconds. If the layers were not profiled, their MACs stand in for those."""
        return self.savings.net(layers) if self.savings else sum(map(self.macs.__getitem__, layers))

    def measured_saving(self, layer: str) -> float | None:
        return (
            self.savings.layers_us[layer] if self.savings and layer in self.savings.timed else None
        )

    def rank(self, layers: Collection[str], samples: Sequence[Feeds]) -> dict[str, float]:
        progress.step(f"Measuring the output error of each of {len(layers)} layers")
        plan, path = self.plan(layers, equalize=True), self.prepared.path
        return self._store.child.call(tasks.rank_layers, path, plan, self._calibration, samples)

    def _measure_savings(self) -> Savings | None:
        """Profile the float model and the all-int8 one. Prefer dynamic MatMuls, as more exact."""
        if self.make(self.macs) is None:
            return None
        before, after = self._profile(self.prepared), self._profile(self.make(self.macs))
        matmuls = [op.name for op in self.layers if op.kind == "matmul" and op.name in self.macs]
        float_us, dynamic_us = (_sum_layers(profile, matmuls) for profile in (before, after))
        if self._calibration and 0.1 * before.total_us < float_us < dynamic_us:
            self._matmul_scheme = "static"
            static = self._profile(self.make(self.macs))
            if _sum_layers(static, matmuls) < dynamic_us:
                after = static
            else:
                self._matmul_scheme = "dynamic"
        if (everything := self.make(self.macs)) and after.layers_us:
            # The machine may have changed its speed between the profiles. Taking turns shows that.
            self._timer.time_once([self._base, everything])
            if ratio := self._timer.ratio(self._base, everything):
                after = after.scale_to(ratio.value * before.total_us)
        self.savings = Savings.from_profiles(
            self.topology, self._elements, self.macs, before, after
        )
        return self.savings

    def _profile(self, candidate: CandidateFile | None) -> Profile:
        """Time the kernels on the target. Where that can't be done, no layer has a time."""
        if candidate and self._store.deadline.allows_step():
            progress.step(f"Timing the layers of {candidate.name}")
            with suppress(LayerscopeError), progress.details():
                job = self._timer.job(candidate)
                graph, time_kernels = _readers.read(job.loaded), job.runtime.kernels
                timeout = self._timer.schedule.timeout
                kernels = time_kernels(job, graph, _PROFILED_RUNS, timeout) if time_kernels else ()
                if layers := self._layer_times.charge(kernels, graph):
                    return Profile(sum(kernel.time_us or 0 for kernel in kernels), layers)
        return Profile(self.latency, {})


def _sum_layers(profile: Profile, names: Iterable[str]) -> float:
    """Return infinity if the profile failed."""
    return sum(profile.layers_us.get(name, 0) for name in names) if profile.layers_us else inf
