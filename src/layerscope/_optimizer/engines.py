"""The clean-up tools that compete. An engine is a function and a line in ENGINES."""

import importlib.util
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from layerscope._base.errors import LayerscopeError, missing_extra
from layerscope._onnx import cleanup, storage
from layerscope._onnx.editing import scalar
from layerscope._records import Effect


@dataclass(frozen=True)
class Engine:
    """A clean-up tool. One that is not `portable` may write operators of a single runtime."""

    name: str
    package: str
    run: Callable[[Path], ir.Model]
    portable: bool = True
    effect: ClassVar[Effect] = "rounding"

    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None


def _run_own(path: Path) -> ir.Model:
    model = storage.load(path)
    cleanup.clean(model)
    return model


def _run_onnxsim(path: Path) -> ir.Model:
    import onnxsim

    return _from_proto(onnxsim.simplify(onnx.load(path, format="protobuf"))[0])


def _run_onnxslim(path: Path) -> ir.Model:
    import onnxslim

    return _from_proto(onnxslim.slim(onnx.load(path, format="protobuf")))


def _run_onnxoptimizer(path: Path) -> ir.Model:
    import onnxoptimizer

    return _from_proto(onnxoptimizer.optimize(onnx.load(path, format="protobuf")))


def _from_proto(result: object) -> ir.Model:
    if not isinstance(result, onnx.ModelProto) or not result.graph.output:
        raise ValueError("it returned no model")
    return storage.from_proto(result)


def _run_onnxscript(path: Path) -> ir.Model:
    """Run onnxscript's optimiser. It would delete epsilons as zeros, so it sees them as inputs."""
    from onnxscript import optimizer

    model = storage.load(path)
    cleanup.normalize(model)
    graph = model.graph
    epsilons = [
        value for value in graph.initializers.values() if 0 < abs(scalar(value) or 0) < 1e-6
    ]
    tensors = [graph.initializers.pop(value.name or "").const_value for value in epsilons]
    for value in epsilons:
        value.const_value = None
        graph.inputs.append(value)
    optimizer.optimize(model)
    for value, tensor in zip(epsilons, tensors, strict=True):
        graph.inputs.remove(value)
        value.const_value = tensor
        graph.register_initializer(value)
    return model


def _run_onnx_ir(path: Path) -> ir.Model:
    model = storage.load(path)
    cleanup.normalize(model)
    ir.passes.Sequential(
        passes.IdentityEliminationPass(),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.RemoveUnusedNodesPass(),
    )(model)
    return model


def _run_onnxruntime(path: Path) -> ir.Model:
    """Make ONNX Runtime's fusions for transformers. A session makes only some by itself."""
    from onnxruntime.transformers.optimizer import optimize_by_fusion

    fused = Path(tempfile.mkdtemp(), "fused.onnx")
    optimize_by_fusion(onnx.load(path, format="protobuf")).save_model_to_file(str(fused), True)
    return storage.load(fused)


OWN_ENGINE = Engine("layerscope", "onnx_ir", _run_own)
ENGINES = [
    OWN_ENGINE,
    Engine("onnxsim", "onnxsim", _run_onnxsim),
    Engine("onnxslim", "onnxslim", _run_onnxslim),
    Engine("onnxoptimizer", "onnxoptimizer", _run_onnxoptimizer),
    Engine("onnxscript", "onnxscript", _run_onnxscript),
    Engine("onnx-ir", "onnx_ir", _run_onnx_ir),
    Engine("onnxruntime", "onnxruntime", _run_onnxruntime, portable=False),
]


def select_engines(only: Sequence[str], runtime_ops: bool) -> list[Engine]:
    """Return the engines that `--only` names, or else all that are allowed, installed or not."""
    known = {engine.name: engine for engine in ENGINES}
    for name in only:
        if name not in known:
            raise LayerscopeError(f"'{name}' is not an engine. Use one of: {', '.join(known)}.")
        if not (known[name].portable or runtime_ops):
            raise LayerscopeError(f"{name} writes non-standard operators. Add --runtime-ops.")
        if not known[name].is_installed():
            raise missing_extra(known[name].package, "optimize")
    return [known[name] for name in only] or [e for e in ENGINES if e.portable or runtime_ops]
