"""The steps that turn one candidate into another.

A step has a `name` for the report and an `effect` on the outputs. Except for an `Engine`, which
reads the file itself, it also has `apply`. That returns None if it finds nothing to change.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, TypeAlias

import onnx_ir as ir

from layerscope._onnx import cleanup, float16, precision, rewrites
from layerscope._onnx.editing import Editor
from layerscope._onnx.quantization.blocks import Rounded, quantize_blocks
from layerscope._onnx.quantization.calibration import Calibration
from layerscope._onnx.quantization.plan import Plan
from layerscope._onnx.quantization.prepare import prepare_model
from layerscope._onnx.quantization.tables import quantize_tables
from layerscope._onnx.quantization.writer import write_plan
from layerscope._onnx.rewrites import activations
from layerscope._optimizer.engines import Engine
from layerscope._records import Effect
from layerscope._request.dataset import Feeds


@dataclass(frozen=True)
class Rewrite:
    """A lossless rewrite. Only a `forced` one may raise the model's opset."""

    name: str
    forced: bool = field(default=False, compare=False)
    effect: ClassVar[Effect] = "rounding"

    def apply(self, model: ir.Model, folder: Path) -> ir.Model | None:
        opset = rewrites.REWRITES[self.name].opset
        if model.opset_imports.get("", 0) < opset:
            if not self.forced:
                return None
            model = cleanup.upgrade_opset(model, opset)
        return model if rewrites.apply_rewrite(Editor(model), self.name) else None


@dataclass(frozen=True)
class Replace:
    """Swaps one activation function for another."""

    old: str
    new: str
    effect: ClassVar[Effect] = "retrain"

    @property
    def name(self) -> str:
        return f"{self.old}={self.new}"

    def apply(self, model: ir.Model, folder: Path) -> ir.Model | None:
        return model if Editor(model).rewrite(activations.replacement(self.old, self.new)) else None


@dataclass(frozen=True)
class Quantize:
    """Converts the layers of a `plan` to int8, in a prepared model with this `calibration`.

    Without a plan, ONNX Runtime's quantiser converts all nodes except `keep_float`: statically
    with `samples`, and dynamically without. All forms count as the same step.
    """

    plan: Plan | None = field(default=None, compare=False)
    calibration: Calibration = field(default_factory=dict, compare=False)
    samples: Sequence[Feeds] = field(default=(), compare=False)
    keep_float: Collection[str] = field(default=(), compare=False)
    name: ClassVar[str] = "int8"
    effect: ClassVar[Effect] = "calibrate"

    def apply(self, model: ir.Model, folder: Path) -> ir.Model | None:
        before = count_ops(model, "DequantizeLinear", "DynamicQuantizeLinear")
        if self.plan:
            write_plan(model, self.plan, self.calibration)
        else:
            model = precision.quantize_model(model, self.samples, folder, self.keep_float)
        after = count_ops(model, "DequantizeLinear", "DynamicQuantizeLinear")
        return model if after > before else None


@dataclass(frozen=True)
class Int4:
    """Stores weights in blocks of 4 bits, or of a layer's own `bits`. All forms are one step."""

    bits: Mapping[str, int] = field(default_factory=dict, compare=False)
    keep_float: Collection[str] = field(default=(), compare=False)
    rounded: Rounded = field(default_factory=dict, compare=False)
    name: ClassVar[str] = "int4"
    effect: ClassVar[Effect] = "depends"

    def apply(self, model: ir.Model, folder: Path) -> ir.Model | None:
        model = prepare_model(model)
        if not quantize_blocks(model, self.bits, self.keep_float, self.rounded):
            return None
        cleanup.prune(model)  # a head that was tied to the embedding table no longer reads it
        quantize_tables(model, self.keep_float)
        return model


@dataclass(frozen=True)
class Float16:
    """Converts to float16."""

    name: ClassVar[str] = "fp16"
    effect: ClassVar[Effect] = "depends"

    def apply(self, model: ir.Model, folder: Path) -> ir.Model | None:
        before = count_ops(model, "Cast")
        float16.convert_to_float16(model)
        return model if count_ops(model, "Cast") > before else None


Step: TypeAlias = Engine | Rewrite | Replace | Quantize | Int4 | Float16


def count_ops(model: ir.Model, *op_types: str) -> int:
    return sum(node.op_type in op_types for node in model.graph.all_nodes())
