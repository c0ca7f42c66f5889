"""Measures the error of each pair of tensors, and how much of the output error it causes."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from layerscope._analysis.layer_errors.causes import Cause, Segment, find_cause
from layerscope._analysis.layer_errors.pairing import Pairs, take_values
from layerscope._analysis.layer_errors.taps import Replay, Taps, Tensors, find_segment, find_sinks
from layerscope._analysis.outputs.comparison import SIGMOID_FLOOR
from layerscope._base import units as units
from layerscope._base.errors import RunError
from layerscope._records import Finding
from layerscope._records.verdicts import LayerError
from layerscope._request import Array

RULE = "diverging-layer"
MAX_FINDINGS = 5
_TRACED_LAYERS = 10  # for each sample: those with the largest own error
_ROUNDING = 1e-4  # a float32 error up to this is not worth tracing
_MIN_OWN, _MIN_LOSSY_HARM = 1e-3, 1e-2
_MIN_SHARE_OF_WORST = 0.2
_SOURCE = "Measured: the layer's own error was added alone to the reference model."


class LayerErrors:
    """Collects the errors of paired tensors over some samples. Each is a root mean square."""

    def __init__(self, a: Taps, b: Taps, pairs: Pairs) -> None:
        taken = set(pairs.values())
        self._pairs, self._sinks = pairs, find_sinks(a)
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
        self._causes: dict[str, tuple[float, Cause]] = {}
        self.samples = 0

    def add_sample(self, expected: Tensors, actual: Tensors, replay: Replay) -> None:
        self.samples += 1
        given = take_values(self._pairs, expected, actual)
        replayed, own = replay(given), {}
        for name, got in given.items():
            self._accumulated[name].append(_relative_error(expected[name], got))
            if replayed[name].shape == got.shape and _has_numbers(replayed[name], expected[name]):
                own[name] = _relative_error(replayed[name], got)
                self._own[name].append(own[name])
        for name in sorted(own, key=lambda name: -own[name])[:_TRACED_LAYERS]:
            if own[name] > _ROUNDING:
                self._trace(name, expected, replayed[name], given[name], replay)
                if own[name] > self._causes.get(name, (0.0,))[0]:
                    dtype = actual[self._pairs[name]].dtype
                    cause = find_cause(self._segments[name], replayed[name], given[name], dtype)
                    self._causes[name] = own[name], cause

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
        """Return a finding for each layer that does much of the harm, the worst first."""
        harm = {name: _rms(errors, self.samples) for name, errors in self._harm.items()}
        found: dict[str, Finding] = {}
        worst = 0.0
        for name in sorted(harm, key=lambda name: -harm[name]):
            cause, paths = self._causes[name][1], self._segments[name].paths
            own, output = _rms(self._own[name]), _rms(self._output[name], self.samples)
            least = _MIN_LOSSY_HARM if cause.is_rounding else _ROUNDING
            if own > _MIN_OWN and harm[name] > max(least, _MIN_SHARE_OF_WORST * worst):
                worst = max(worst, min(harm[name], 1.0))
                message = f"{_describe_errors(paths[0], own, output)} {cause.text}"
                finding = Finding(
                    RULE, message, cause.remedy, None, "depends", _SOURCE, layers=paths
                )
                found.setdefault(paths[0], finding)
        return tuple(found.values())[:MAX_FINDINGS]


def _describe_errors(path: str, own: float, output: float) -> str:
    layer = path or "The model's own forward"
    if np.isinf(own):
        return f"{layer} is the first layer that gives NaN or infinity."
    effect = f"by {_percent(output)}" if np.isfinite(output) else "to NaN or another shape"
    return f"{layer} adds an error of {_percent(own)}, which alone changes the outputs {effect}."


def _percent(share: float) -> str:
    return units.percent(share) if share >= 0.001 else "less than 0.1%"


def _has_numbers(replayed: Array, expected: Array) -> bool:
    """Whether the layer's input was sound. After the first NaN, no layer's own error is known."""
    return bool(
        np.isfinite(replayed).all() or (np.isfinite(replayed) == np.isfinite(expected)).all()
    )


def _relative_error(want: Array, got: Array) -> float:
    """Return the relative L2 error. It is infinite for other shapes, or NaN in other places."""
    if want.shape != got.shape:
        return np.inf
    want, got = (array.ravel().astype(np.float64) for array in (want, got))
    ordinary = np.abs(want) < 1e9  # what is larger is a mask, which would hide all other values
    if not ordinary.all():
        want, got = want[ordinary], got[ordinary]
    error = np.abs(got - want)
    if not np.isfinite(largest := error.max(initial=0)):
        return np.inf
    if largest <= SIGMOID_FLOOR and want.min(initial=0) >= 0 and want.max(initial=0) < 0.01:
        return 0.0  # the rounding of a sigmoid near 0
    return float(np.linalg.norm(error) / (np.linalg.norm(want) or np.sqrt(error.size)))


def _rms(errors: Sequence[float], count: int = 0) -> float:
    return float(np.sqrt(np.square(errors).sum() / (count or len(errors))))


def _finite(error: float | None) -> float | None:
    return error if error is not None and np.isfinite(error) else None
