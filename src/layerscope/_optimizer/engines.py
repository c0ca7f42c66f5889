"""The clean-up tools that compete. An engine is a function and a line in ENGINES."""

import importlib.util
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from layerscope._base.errors import LayerscopeError, missing_extra
from layerscope._onnx import cleanup, storage

OWN = "layerscope"


class Engine(NamedTuple):
    """`portable` is False where the result may hold operators of one runtime alone."""

    package: str
    run: Callable[[Path], ir.Model]
    portable: bool = True


def _own(path: Path) -> ir.Model:
    model = storage.load(path)
    cleanup.clean(model)
    return model


def _onnxsim(path: Path) -> ir.Model:
    import onnxsim

    return ir.from_proto(_proto(onnxsim.simplify(_whole(path))[0]))


def _onnxslim(path: Path) -> ir.Model:
    import onnxslim

    return ir.from_proto(_proto(onnxslim.slim(_whole(path))))


def _onnxoptimizer(path: Path) -> ir.Model:
    import onnxoptimizer

    return ir.from_proto(_proto(onnxoptimizer.optimize(_whole(path))))


def _whole(path: Path) -> onnx.ModelProto:
    return onnx.load(path, format="protobuf")


def _proto(result: object) -> onnx.ModelProto:
    if not isinstance(result, onnx.ModelProto) or not result.graph.output:
        raise ValueError("it returned no model")
    return result


def _onnx_ir(path: Path) -> ir.Model:
    model = storage.load(path)
    cleanup.normalize(model)
    ir.passes.Sequential(
        passes.IdentityEliminationPass(),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.RemoveUnusedNodesPass(),
    )(model)
    return model


def _onnxruntime(path: Path) -> ir.Model:
    """Its fusions for transformers, of which the runtime does not make all by itself."""
    from onnxruntime.transformers.optimizer import optimize_by_fusion

    fused = Path(tempfile.mkdtemp(), "fused.onnx")
    optimize_by_fusion(_whole(path)).save_model_to_file(str(fused), True)
    return storage.load(fused)


ENGINES: Mapping[str, Engine] = {
    OWN: Engine("onnx_ir", _own),
    "onnxsim": Engine("onnxsim", _onnxsim),
    "onnxslim": Engine("onnxslim", _onnxslim),
    "onnxoptimizer": Engine("onnxoptimizer", _onnxoptimizer),
    "onnx-ir": Engine("onnx_ir", _onnx_ir),
    "onnxruntime": Engine("onnxruntime", _onnxruntime, portable=False),
}


def chosen_engines(only: Sequence[str], runtime_ops: bool) -> tuple[list[str], list[str]]:
    """The engines to run, and those that would run if they were installed."""
    for name in only:
        if name not in ENGINES:
            raise LayerscopeError(f"'{name}' is not an engine. Use one of: {', '.join(ENGINES)}.")
        if not (ENGINES[name].portable or runtime_ops):
            raise LayerscopeError(f"{name} writes operators of its own. Add --runtime-ops.")
        if not _is_installed(name):
            raise missing_extra(ENGINES[name].package, "optimize")
    wanted = only or [name for name, engine in ENGINES.items() if engine.portable or runtime_ops]
    present = list(filter(_is_installed, wanted))
    return present, [name for name in wanted if name not in present]


def _is_installed(name: str) -> bool:
    return importlib.util.find_spec(ENGINES[name].package) is not None
