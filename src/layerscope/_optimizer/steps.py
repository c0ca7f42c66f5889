"""Makes one candidate file from a recipe. This is the work that runs in the sandbox."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from layerscope._onnx import cleanup, interface, precision, storage, structure
from layerscope._onnx.editing import Editor
from layerscope._onnx.file import onnx_bytes
from layerscope._onnx.rewrites import REWRITES, Rewrite, activations
from layerscope._records import Shape
from layerscope._request import Array

PRECISIONS = ("int8", "fp16")
_CONVERSIONS = ("Cast", "DequantizeLinear", "DynamicQuantizeLinear")


@dataclass(frozen=True)
class Recipe:
    """An engine, if any, and then `steps`: rewrites, replacements ("mish=relu"), a precision.

    A rewrite that needs a newer opset than the model's is made only if it is in `upgrades`.
    """

    source: Path
    engine: Callable[[Path], ir.Model] | None = None
    steps: tuple[str, ...] = ()
    upgrades: tuple[str, ...] = ()
    calibration: Sequence[Mapping[str, Array]] = ()


class Made(NamedTuple):
    """`steps` are those of the recipe that found something to change."""

    steps: tuple[str, ...]
    nodes: int
    file_bytes: int
    fingerprint: str


def is_lossy(step: str) -> bool:
    return step in PRECISIONS or "=" in step


def make(recipe: Recipe, original: Path, target: Path) -> Made | None:
    """Writes `target`; or gives None, where the recipe has only steps that found nothing."""
    model = recipe.engine(recipe.source) if recipe.engine else storage.load(recipe.source)
    before = storage.load(original)
    folded = _count(model, "BatchNormalization") < _count(before, "BatchNormalization")
    done = ["fold-batchnorm"] * bool(recipe.engine and folded)
    if edits := [step for step in recipe.steps if step not in PRECISIONS]:
        cleanup.tidy(model)
    for step in edits:
        model, count = _edited(model, step, step in recipe.upgrades)
        done += [step] * bool(count)
    for step in (step for step in recipe.steps if step in PRECISIONS):
        conversions = _count(model, *_CONVERSIONS)
        model = precision.convert_model_precision(
            model, step == "int8", recipe.calibration, target.parent
        )
        done += [step] * (_count(model, *_CONVERSIONS) > conversions)
    if not (done or recipe.engine):
        return None
    interface.restore(model, before)
    storage.save(model, target)
    return described(target)._replace(steps=tuple(done))


def _count(model: ir.Model, *op_types: str) -> int:
    return sum(node.op_type in op_types for node in model.graph)


def _edited(model: ir.Model, step: str, upgrade: bool) -> tuple[ir.Model, int]:
    old, _, new = step.partition("=")
    rewrite = Rewrite(activations.replacement(old, new)) if new else REWRITES[step]
    edited = model
    if model.opset_imports.get("", 0) < rewrite.opset:
        if not upgrade:
            return model, 0
        edited = cleanup.upgrade_opset(model, rewrite.opset)
    count = Editor(edited).rewrite(rewrite.rule)
    cleanup.prune(edited)
    return edited if count else model, count


def described(path: Path) -> Made:
    model = storage.load(path)
    size = onnx_bytes(path)
    return Made((), structure.count_nodes(model), size, structure.fingerprint(model))


def adapt(source: Path, target: Path, shapes: Mapping[str, Shape], freeze: bool) -> None:
    """The original with the changes to its inputs that the user asked for, and no other."""
    model = storage.load(source)
    if freeze:
        interface.freeze(model)
    if shapes:
        interface.pin(model, shapes)
    storage.save(model, target)
