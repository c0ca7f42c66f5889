"""Reads each layer's error from the toolkit's accuracy_analysis, under the user's layer names."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from layerscope import _readers
from layerscope._analysis.layer_errors.errors import RULE
from layerscope._base import units as units
from layerscope._convert import conversion
from layerscope._records import Finding, LayerError
from layerscope._runtimes.rknn.prepare import Build, run_build
from layerscope._sessions.job import Job

_MIN_OWN, _MAX_FINDINGS = 0.03, 3
_SOURCE = "rknn-toolkit2's accuracy_analysis, in its simulator."
_HYBRID = "Keep it in float16, with the toolkit's hybrid quantisation."


class _Row(NamedTuple):
    """A tensor's relative errors, and its largest value in the source model and in the simulator.

    The figures are None for a tensor that is fused away.
    """

    tensor: str
    own: float | None
    accumulated: float | None
    largest: float | None
    simulated: float | None


def analyse_layers(job: Job, folder: Path) -> tuple[tuple[LayerError, ...], tuple[Finding, ...]]:
    """Build the model again, because the toolkit analyses only a model that it has just built."""
    build: Build = job.context
    assert build.model and build.model.path
    samples, _ = conversion.calibration_samples(job.target, job.feeds)
    with conversion.converting(job.loaded, f"the {build.chip}"):
        run_build(build.python, build.chip, build.model.path, job.feeds, samples, folder, "analyse")
    graph = _readers.read(build.model)
    paths = {tensor.name: op.path for op in graph.ops for tensor in op.outputs}
    paths |= {tensor.name: tensor.name for tensor in graph.inputs}
    layers: dict[str, tuple[_Row, float | None, list[str]]] = {}
    fused: list[str] = []
    for row in (_Row(*cells) for cells in json.loads((folder / "analysis.json").read_bytes())):
        fused.append(_find_path(row.tensor, paths))
        if row.largest is not None:
            worst, _, names = layers.get(fused[0], (row, None, fused))
            layers[fused[0]] = max(worst, row, key=_own_error), row.accumulated, names
            fused = []
    ranked = sorted(layers.values(), key=lambda layer: -_own_error(layer[0]))[:_MAX_FINDINGS]
    least = max([_MIN_OWN, *(min(_own_error(row), 1) / 2 for row, _, _ in ranked)])
    return (
        tuple(LayerError(path, row.own, total) for path, (row, total, _) in layers.items()),
        tuple(_make_finding(r, names, job) for r, _, names in ranked if _own_error(r) >= least),
    )


def _find_path(tensor: str, paths: Mapping[str, str]) -> str:
    """The toolkit adds words such as _int8 or _mm to the names of the tensors that it changes."""
    stems = (tensor[:end] for end in range(len(tensor), 0, -1) if tensor[end : end + 1] in "_-#")
    return next((paths[stem] for stem in stems if stem in paths), tensor)


def _own_error(row: _Row) -> float:
    return float("inf") if row.own is None else row.own


def _make_finding(row: _Row, layers: list[str], job: Job) -> Finding:
    largest, simulated = row.largest or 0.0, row.simulated or 0.0
    if not job.target.int8:
        cause = f"Its values reach {largest:.3g}, and float16 holds at most 65,504, in 3 digits."
        advice = "Scale its input down, or compute this part of the model in the application."
    elif simulated < 0.8 * largest:
        cause = f"int8 likely clips its values: they reach {largest:.3g}, but {simulated:.3g} here."
        advice = f"Calibrate on more typical samples. Or: {_HYBRID}"
    else:
        cause, advice = (
            "The likely cause is the rounding of its weights or values to int8.",
            _HYBRID,
        )
    error = (
        "gives NaN or infinity" if row.own is None else f"adds an error of {units.percent(row.own)}"
    )
    message = f"{layers[0]} {error}. {cause}"
    return Finding(
        RULE, message, advice, None, "depends", _SOURCE, layers=tuple(dict.fromkeys(layers))
    )
