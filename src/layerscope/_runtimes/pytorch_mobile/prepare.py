"""Converts a PyTorch model to TorchScript for the lite interpreter."""

import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from layerscope import _readers
from layerscope._base import progress
from layerscope._base.errors import describe
from layerscope._convert import capture
from layerscope._convert.cache import Metadata, build_cached, versions
from layerscope._convert.conversion import converting, refuse_precision_flags, unsupported
from layerscope._readers.pytorch.live import find_precision
from layerscope._request.binding import make_file_feeds
from layerscope._sessions.job import Job

_FILE = "model.ptl"


def prepare(job: Job, folder: Path) -> Job:
    loaded, target = job.loaded, job.target
    refuse_precision_flags(
        target,
        "pytorch-mobile runs a model in the precision that it has. Quantise it in your own code, "
        "or use --runtime executorch.",
    )
    if loaded.module is None:  # a file that only the lite interpreter can open
        assert loaded.path
        return replace(job, files=(loaded.path,), feeds=make_file_feeds(loaded.source, None))
    feeds = _readers.feeds(loaded)
    job = replace(job, feeds=feeds, precision=find_precision(loaded))
    if loaded.format == "pytorch-mobile":
        assert loaded.path
        return replace(job, files=(loaded.path,))
    progress.step(f"Converting {loaded.name} for PyTorch Mobile")
    with converting(loaded, target.runtime), capture.flat_call(loaded) as (flat, inputs):
        try:
            module, warnings = capture.script_module(flat, inputs)
            made, facts = _convert_cached(module, folder)
        except RuntimeError:  # the lite interpreter lacks some types, such as detectors' classes
            with _scripted_nms():
                module, warnings = capture.trace_module(flat, inputs)
            made, facts = _convert_cached(module, folder)
    return replace(
        job, files=(made / _FILE,), converted=True, notes=tuple(facts["notes"]), warnings=warnings
    )


def _scripted_nms() -> AbstractContextManager[object]:
    """Under a trace torchvision picks a slower NMS, which also breaks ties in another order."""
    boxes = sys.modules.get("torchvision.ops.boxes")
    if boxes is None:
        return nullcontext()
    return mock.patch.object(boxes, "batched_nms", torch.jit.script(boxes.batched_nms))


def _convert_cached(module: torch.jit.ScriptModule, folder: Path) -> tuple[Path, Metadata]:
    parts = [Path(__file__), versions("torch"), capture.script_content(module)]
    return build_cached(parts, folder, partial(_save, module))


def _save(module: torch.jit.ScriptModule, folder: Path) -> Metadata:
    from torch.jit.mobile import _load_for_lite_interpreter
    from torch.utils.mobile_optimizer import optimize_for_mobile

    if python_calls := module.inlined_graph.findAllNodes("prim::PythonOp"):
        raise unsupported([f"the Python function {node.pyname()}" for node in python_calls])
    notes = []
    try:
        module = optimize_for_mobile(module)
    except Exception as error:
        why = "this torch has no XNNPACK" if "XNNPACK" in str(error) else describe(error, 120)
        notes.append(
            f"Exported without optimize_for_mobile ({why}), so an optimised file may be faster."
        )
    module._save_for_lite_interpreter(str(folder / _FILE))
    _load_for_lite_interpreter(str(folder / _FILE))  # it can't read every type that it writes
    names = torch.jit.export_opnames(module)
    if extra := sorted(name for name in names if name.startswith("torchvision::")):
        notes.append(f"An app or runner must link torchvision's operators: {', '.join(extra)}.")
    return {"notes": notes}
