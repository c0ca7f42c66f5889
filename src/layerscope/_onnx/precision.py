"""Lossy conversions: to 8-bit integers, by ONNX Runtime's quantiser, and to float16."""

import logging
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedOpsetsPass

from layerscope._base.errors import LayerscopeError, RunError, describe
from layerscope._onnx import cleanup, interface, storage
from layerscope._onnx.editing import is_constant
from layerscope._onnx.float16 import convert_to_float16
from layerscope._request import Array

_PER_CHANNEL_OPSET = 13
_PRODUCTS = ["Conv", "ConvTranspose", "Gemm", "MatMul"]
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
    with _quiet(), tempfile.TemporaryDirectory(prefix="layerscope-") as folder:
        try:
            result = storage.load(model)
            if int8 or fp16:
                cleanup.clean(result)  # a BatchNorm left between layers would stay in float
                result = convert_model_precision(result, int8, calibration, Path(folder))
                interface.restore(result, storage.load(model))
            storage.save(result, output)
        except LayerscopeError:
            raise
        except Exception as error:
            raise RunError(
                f"Can't convert the model to {'int8' if int8 else 'float16'}: {describe(error)}"
            ) from error


def convert_model_precision(
    model: ir.Model, int8: bool, calibration: Sequence[Mapping[str, Array]], folder: Path
) -> ir.Model:
    """In int8, or else float16. `folder` must last as long as the result."""
    cleanup.normalize(model)
    if int8:
        model = _quantized(model, folder, calibration)
    else:
        convert_to_float16(model)
    model.graph.sort()
    cleanup.prune(model)
    RemoveUnusedOpsetsPass()(model)
    return model


def _quantized(
    model: ir.Model, folder: Path, calibration: Sequence[Mapping[str, Array]]
) -> ir.Model:
    from onnxruntime import quantization

    source, target = folder / "float.onnx", folder / "int8.onnx"
    if model.opset_imports.get("", 0) < _PER_CHANNEL_OPSET and not storage.is_large(model):
        model = cleanup.upgrade_opset(model, _PER_CHANNEL_OPSET)
    NameFixPass()(model)  # the quantiser knows nodes by name
    storage.save(model, source)
    options = {
        "per_channel": model.opset_imports.get("", 0) >= _PER_CHANNEL_OPSET,
        # x86 processors without VNNI saturate when 8-bit weights meet 8-bit activations.
        "reduce_range": True,
        "weight_type": quantization.QuantType.QInt8,
        "use_external_data_format": storage.is_large(model),
    }
    if calibration:
        attention = _has_attention(model)
        # There, rounding the products' results as well doubles the drift.
        exact = {"OpTypesToExcludeOutputQuantization": ["MatMul"]}
        quantization.quantize_static(
            source,
            target,
            _Batches(calibration),
            activation_type=quantization.QuantType.QUInt8,  # int8 ones run slower on x86
            op_types_to_quantize=_PRODUCTS if attention else None,
            nodes_to_exclude=_tail(model) + (_weightless(model) if attention else []),
            extra_options=exact if attention else None,
            **options,
        )
    else:
        quantization.quantize_dynamic(source, target, op_types_to_quantize=_DYNAMIC, **options)
    return storage.load(target)


def _tail(model: ir.Model) -> list[str | None]:
    """The nodes after the last products. A detector joins coordinates and scores there, and
    one 8-bit scale for both would round every score to zero."""
    needed: set[ir.Node] = set()
    for node in reversed(model.graph):
        if node.op_type in _PRODUCTS or needed.intersection(node.successors()):
            needed.add(node)
    # An activation that directly follows a product is merged into it.
    merged = {n for one in needed for n in one.successors() if n.op_type in ("Relu", "Clip")}
    return [node.name for node in model.graph if node not in needed and node not in merged]


def _weightless(model: ir.Model) -> list[str | None]:
    """Attention's own products, of two activations."""
    products = (node for node in model.graph if node.op_type == "MatMul")
    return [node.name for node in products if not any(map(is_constant, node.inputs))]


def _has_attention(model: ir.Model) -> bool:
    """Its masks and residual sums span ranges that 8 bits can't hold."""
    inner = (node for node in model.graph if not any(v.is_graph_output() for v in node.outputs))
    return any(node.op_type in ("Softmax", "Attention", "LayerNormalization") for node in inner)


class _Batches:
    """The quantiser's CalibrationDataReader."""

    def __init__(self, batches: Sequence[Mapping[str, Array]]) -> None:
        self._left = map(dict, batches)

    def get_next(self) -> dict[str, Array] | None:
        return next(self._left, None)


@contextmanager
def _quiet() -> Iterator[None]:
    """The tools log to the root logger, which gives itself a handler if it has none."""
    root, handler = logging.getLogger(), logging.NullHandler()
    disabled = root.manager.disable
    root.addHandler(handler)
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled)
        root.removeHandler(handler)
