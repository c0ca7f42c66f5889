"""The work on model files that the int8 search needs. These functions run in a child process."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from layerscope._onnx import storage
from layerscope._onnx.quantization.calibration import Calibration, calibrate
from layerscope._onnx.quantization.operators import find_operators, find_topology
from layerscope._onnx.quantization.plan import Plan, Topology
from layerscope._onnx.quantization.prepare import prepare_model
from layerscope._onnx.quantization.sensitivity import measure_sensitivity
from layerscope._request import Feeds


def prepare_file(source: Path, target: Path) -> Topology:
    """Write the form of the model that plans refer to, and return its operators."""
    model = prepare_model(storage.load(source))
    storage.save(model, target)
    return find_topology(find_operators(model))


def calibrate_file(path: Path, samples: Sequence[Feeds]) -> Calibration:
    model = storage.load(path)
    return calibrate(model, find_operators(model), samples, path.parent)


def rank_layers(
    path: Path, plan: Plan, calibration: Calibration, samples: Sequence[Feeds]
) -> dict[str, float]:
    """Return the output error that each of the plan's layers adds.

    The weights have 7 bits here, because this machine may saturate where the target does not.
    """
    plan = replace(plan, weight_bits=7)
    return measure_sensitivity(storage.load(path), plan, calibration, samples, path.parent)
