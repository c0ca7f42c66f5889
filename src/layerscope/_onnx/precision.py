"""Converts a whole model to int8, with ONNX Runtime's quantiser, or to float16."""

import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedOpsetsPass

from layerscope._base.errors import LayerscopeError, RunError, describe
from layerscope._base.silence import silence
from layerscope._onnx import cleanup, interface, storage
from layerscope._onnx.editing import is_constant
from layerscope._onnx.float16 import convert_to_float16
from layerscope._onnx.quantization.prepare import PER_CHANNEL_OPSET, prepare_model
from layerscope._onnx.structure import foreign_operators
from layerscope._request import Array

_LAYERS = ["Conv", "ConvTranspose", "Gemm", "MatMul"]
# The dynamic quantiser's others become ONNX Runtime's own operators.
_DYNAMIC = ["Conv", "MatMul", "Gather"]


def convert_precision(
    model: Path,
    output: Path,
    *,
    int8: bool,
    fp16: bool,
    calibration: Sequence[Mapping[str, Array]] = (),
) -> None:
    """Write `model` to `output` in the lower precision, with the same inputs and outputs.

    `int8` is static (QDQ) with `calibration` and dynamic without. It is saved as `storage.save`
    does it.
    """
    with silence(), tempfile.TemporaryDirectory(prefix="layerscope-") as folder:
        try:
            result = storage.load(model)
            if int8 or fp16:
                cleanup.clean(result)  # a BatchNorm left between layers would stay in float
                if int8:
                    result = quantize_model(result, calibration, Path(folder))
                else:
                    convert_to_float16(result)
                interface.restore(result, storage.load(model))
            storage.save(result, output)
        except LayerscopeError:
            raise
        except Exception as error:
            raise RunError(
                f"Can't convert the model to {'int8' if int8 else 'float16'}: {describe(error)}"
            ) from error


def quantize_model(
    model: ir.Model,
    calibration: Sequence[Mapping[str, Array]],
    folder: Path,
    keep_float: Collection[str] = (),
) -> ir.Model:
    """Return an int8 copy of the model. `folder` must exist for as long as the copy is used."""
    from onnxruntime import __version__, quantization

    model = prepare_model(model)
    source, target = folder / "float.onnx", folder / "int8.onnx"
    storage.save(model, source)
    options = {
        "per_channel": model.opset_imports.get("", 0) >= PER_CHANNEL_OPSET,
        # x86 processors without VNNI saturate when 8-bit weights meet 8-bit activations.
        "reduce_range": True,
        "weight_type": quantization.QuantType.QInt8,
        "use_external_data_format": storage.is_large(model),
    }
    # Shape inference stops at ONNX Runtime's own operators, so the type after them is given.
    extra = {"DefaultTensorType": ir.DataType.FLOAT.value} if foreign_operators(model) else {}
    if calibration:
        attention = _has_attention(model)
        # There, rounding the results of MatMul as well doubles the output error.
        exact = {"OpTypesToExcludeOutputQuantization": ["MatMul"]} if attention else {}
        excluded = _nodes_after_last_layer(model) + (_attention_matmuls(model) if attention else [])
        quantization.quantize_static(
            source,
            target,
            _Batches(calibration),
            activation_type=quantization.QuantType.QUInt8,  # int8 ones run slower on x86
            op_types_to_quantize=_LAYERS if attention else None,
            nodes_to_exclude=[*excluded, *keep_float],
            extra_options={**extra, **exact},
            **options,
        )
    else:
        is_old = tuple(map(int, __version__.split(".")[:2])) < (1, 24)
        if is_old and any(node.op_type == "Conv" for node in model.graph):
            options["weight_type"] = quantization.QuantType.QUInt8  # all that its ConvInteger takes
        quantization.quantize_dynamic(
            source,
            target,
            op_types_to_quantize=_DYNAMIC,
            nodes_to_exclude=list(keep_float),
            extra_options=extra,
            **options,
        )
    model = storage.load(target)
    model.graph.sort()
    cleanup.prune(model)
    RemoveUnusedOpsetsPass()(model)
    return model


def _nodes_after_last_layer(model: ir.Model) -> list[str | None]:
    """Name the nodes after the last convolution or matrix multiplication.

    A detector joins coordinates and scores there. One scale for both would make every score zero.
    """
    needed: set[ir.Node] = set()
    for node in reversed(model.graph):
        if node.op_type in _LAYERS or needed.intersection(node.successors()):
            needed.add(node)
    # An activation that directly follows such a layer is merged into it.
    merged = {n for node in needed for n in node.successors() if n.op_type in ("Relu", "Clip")}
    return [node.name for node in model.graph if node not in needed and node not in merged]


def _attention_matmuls(model: ir.Model) -> list[str | None]:
    """Name the multiplications of two activations."""
    matmuls = (node for node in model.graph if node.op_type == "MatMul")
    return [node.name for node in matmuls if not any(map(is_constant, node.inputs))]


def _has_attention(model: ir.Model) -> bool:
    """Detect attention, whose masks and residual sums span more than 8 bits can hold."""
    inner = (node for node in model.graph if not any(v.is_graph_output() for v in node.outputs))
    return any(node.op_type in ("Softmax", "Attention", "LayerNormalization") for node in inner)


class _Batches:
    """The quantiser's CalibrationDataReader."""

    def __init__(self, batches: Sequence[Mapping[str, Array]]) -> None:
        self._left = map(dict, batches)

    def get_next(self) -> dict[str, Array] | None:
        return next(self._left, None)
