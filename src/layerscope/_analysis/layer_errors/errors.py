"""Measures the error of each pair of tensors, and how much of the output error it causes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from layerscope._analysis.layer_errors.causes import Cause, Segment, find_cause
from layerscope._analysis.layer_errors.pairing import Pairs, take_values
from layerscope._analysis.layer_errors.taps import (
    MASK_VALUE,
    Replay,
    Taps,
    Tensors,
    find_segment,
    find_sinks,
)
from layerscope._analysis.outputs.comparison import SIGMOID_FLOOR
from layerscope._base import units as units
from layerscope._base.errors import RunError
from layerscope._records import Finding, LayerError
from layerscope._request import Array

RULE = "diverging-layer"
MAX_NAMED = 10
_TRACED, _TRACED_BYTES = 12, 5 * 10**9  # the layers of each sample, and the tensors of the first
_ROUNDING = 1e-4  # a float32 error up to this is not worth tracing
_MIN_OWN, _MIN_LOSSY_HARM = 1e-3, 1e-2
_MIN_SHARE_OF_WORST = 0.1
_SOURCE = "Measured: the layer's own error was added alone to the reference model."


class LayerErrors:
    """Collects the errors of paired tensors over some samples. Each is a root mean square."""

    def __init__(self, a: Taps, b: Taps, pairs: Pairs) -> None:
        taken = set(pairs.values())
        self._a, self._pairs, self._sinks = a, pairs, find_sinks(a)
        # A softmax or a sigmoid can hide an error on one input, so the logits are watched too.
        self._watched = [*self._sinks, *[name for name in a if a[name].weighted][-1:]]
        self._segments = {
            name: Segment(
                [a[tap] for tap in find_segment(a, name, pairs)],
                [b[tap] for tap in find_segment(b, other, taken)],
            )
            for name, other in pairs.items()
        }
        self._own, self._accumulated, self._output, self._harm = (
            defaultdict[str, list[float]](list) for _ in range(4)
        )
        self._causes: dict[str, Cause] = {}
        self.samples = 0

    def add_sample(
        self, expected: Tensors, actual: Tensors, replay_a: Replay, replay_b: Replay | None
    ) -> None:
        """Measure one input. Where B can't be replayed, A's layers are given B's inputs instead."""
        self.samples += 1
        given = take_values(self._pairs, expected, actual)
        if replay_b:
            fed = take_values({b: a for a, b in self._pairs.items()}, actual, expected)
            wanted, found = expected, take_values(self._pairs, expected, replay_b(fed))
        else:
            wanted, found = replay_a(given), given
        broken = {name for name in given if _lost(expected[name], given[name])}
        own = {}
        for name in given:
            self._accumulated[name].append(_relative_error(expected[name], given[name]))
            parents = (parent for tap in self._segments[name].a for parent in tap.parents)
            if (
                name in found
                and wanted[name].shape == found[name].shape
                and broken.isdisjoint(parents)
            ):
                own[name] = _relative_error(wanted[name], found[name])
                self._own[name].append(own[name])
        for name in self._choose_traced(own, sum(value.nbytes for value in expected.values())):
            self._trace(name, expected, wanted[name], found[name], replay_a)
            if self._harm[name] and self._harm[name][-1] >= max(self._harm[name]):
                dtype = actual[self._pairs[name]].dtype
                self._causes[name] = find_cause(
                    self._segments[name], wanted[name], found[name], dtype
                )

    def _choose_traced(self, own: Mapping[str, float], run_bytes: int) -> list[str]:
        """A small error can do much harm, so the first sample traces as many as it can afford."""
        ranked = sorted((name for name in own if own[name] > _ROUNDING), key=lambda n: -own[n])
        if self.samples == 1:
            return ranked[: max(_TRACED_BYTES // max(run_bytes, _TRACED_BYTES // 200), _TRACED)]
        known = sorted(ranked, key=lambda name: -max(self._harm.get(name) or [0]))
        return list(dict.fromkeys((*known[:_TRACED], *ranked[: _TRACED // 4])))

    def _trace(self, name: str, expected: Tensors, want: Array, got: Array, replay: Replay) -> None:
        """Add this layer's own error alone to the reference, and see what reaches the end."""
        with np.errstate(all="ignore"), suppress(RunError):
            changed = np.where(want == got, expected[name], expected[name] + (got - want))
            values = {**replay({name: changed}), name: changed}
            errors = [_relative_error(expected[tap], values[tap]) for tap in self._watched]
            self._output[name].append(max(errors[: len(self._sinks)]))
            self._harm[name].append(max(errors))

    def rows(self) -> tuple[LayerError, ...]:
        """Return one row for each layer. A layer with several tensors has their largest errors."""
        layers: dict[str, list[str]] = defaultdict(list)
        for name in self._accumulated:
            layers[self._segments[name].paths[0]].append(name)
        return tuple(
            LayerError(
                path,
                _finite(max((_rms(self._own[n]) for n in names if n in self._own), default=None)),
                _finite(_rms(self._accumulated[names[-1]])),
            )
            for path, names in layers.items()
        )

    def findings(self) -> tuple[Finding, ...]:
        """Return a finding for each layer that does much of the harm, the worst first.

        Neighbouring layers that are rounded share one, as they must return to float together.
        """
        groups: list[list[str]] = []
        paths: dict[str, set[str]] = {}
        for name in self._find_harmful():
            layers = self._list_layers(name)
            paths[name] = set(layers if self._causes[name].is_rounding else layers[:1])
            near = [group for group in groups if any(paths[name] & paths[n] for n in group)]
            for group in near[1:]:
                near[0] += group
                groups.remove(group)
            if near:
                near[0].append(name)
            else:
                groups.append([name])
        return tuple(map(self._make_finding, groups))

    def _find_harmful(self) -> list[str]:
        ends = [max(self._accumulated.get(name) or [np.inf]) for name in self._watched]
        if max(ends) <= _ROUNDING:
            return []
        harm = {name: _rms(errors, self.samples) for name, errors in self._harm.items() if errors}
        harmful = []
        for name in sorted(harm, key=lambda name: -harm[name]):
            is_fault = harm[name] > _ROUNDING and _rms(self._own[name]) > _MIN_OWN
            if harm[name] > _MIN_LOSSY_HARM if self._causes[name].is_rounding else is_fault:
                harmful.append(name)
        least = _MIN_SHARE_OF_WORST * min(harm[harmful[0]], 1.0) if harmful else 0.0
        return [name for name in harmful if harm[name] > least][:MAX_NAMED]

    def _list_layers(self, name: str) -> list[str]:
        """A tensor stays rounded while any layer that reads it is quantised, so list those too."""
        readers = [tap.path for tap in self._a.values() if name in tap.parents]
        return [*self._segments[name].paths, *readers * self._causes[name].is_rounding]

    def _make_finding(self, names: Sequence[str]) -> Finding:
        cause, paths = self._causes[names[0]], [self._segments[name].paths[0] for name in names]
        own, output = _rms(self._own[names[0]]), _rms(self._output[names[0]], self.samples)
        message = f"{_describe_errors(paths[0], own, output)} {cause.text}"
        if others := len(set(paths)) - 1:
            message += f" Harm also comes from {units.plural(others, 'layer')} next to it."
        paths += [path for name in names for path in self._list_layers(name)]
        layers = tuple(dict.fromkeys(paths))
        return Finding(RULE, message, cause.remedy, None, "depends", _SOURCE, layers=layers)


def _describe_errors(path: str, own: float, output: float) -> str:
    layer = path or "The model's own forward"
    if np.isinf(own):
        return f"{layer} is the first layer that gives NaN or infinity."
    effect = f"by {_percent(output)}" if np.isfinite(output) else "to NaN or another shape"
    return f"{layer} adds an error of {_percent(own)}, which alone changes the outputs {effect}."


def _percent(share: float) -> str:
    return units.percent(share) if share >= 0.001 else "less than 0.1%"


def _lost(want: Array, got: Array) -> bool:
    """Whether numbers became NaN or infinite. The own error of the next layer is then unknown."""
    return not np.isfinite(got).all() and bool(
        (np.isfinite(want) & ~np.isfinite(got.reshape(want.shape))).any()
    )


def _relative_error(want: Array, got: Array) -> float:
    """Return the relative L2 error. It is infinite for other shapes, or NaN in other places."""
    if want.shape != got.shape:
        return np.inf
    want, got = (a.ravel().astype(np.result_type(a, np.float32), copy=False) for a in (want, got))
    if not max(want.max(initial=0), -want.min(initial=0)) < MASK_VALUE:
        want, got = want[ordinary := np.abs(want) < MASK_VALUE], got[ordinary]
    error = np.abs(got - want)
    if not np.isfinite(largest := error.max(initial=0)):
        return np.inf
    if not largest or (largest <= SIGMOID_FLOOR and want.min() >= 0 and want.max() < 0.01):
        return 0.0  # a sigmoid near 0 is mostly rounding
    scale = float(np.linalg.norm(want)) or np.sqrt(error.size)
    return float(largest) * float(np.linalg.norm(error / largest)) / scale


def _rms(errors: Sequence[float], count: int = 0) -> float:
    return float(np.sqrt(np.square(errors).sum() / (count or len(errors))))


def _finite(error: float | None) -> float | None:
    return error if error is not None and np.isfinite(error) else None
