"""Converts a PyTorch model to an ExecuTorch program."""

import copy
import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from layerscope import _readers
from layerscope._base import progress
from layerscope._base.errors import LayerscopeError, describe, require
from layerscope._base.silence import silence
from layerscope._convert import conversion
from layerscope._convert.cache import Metadata, build_cached, versions
from layerscope._request import Array, Port
from layerscope._request.binding import make_file_feeds
from layerscope._runtimes.executorch.kernels import calls_of
from layerscope._sessions.job import Job

_FILE = "model.pte"
_BINDINGS = "executorch.extension.pybindings.portable_lib"


def prepare(job: Job, folder: Path) -> Job:
    loaded, target = job.loaded, job.target
    if loaded.format == "executorch":
        assert loaded.path
        conversion.refuse_precision_flags_for_native_file(loaded, target)
        declared = _declared(loaded.path)
        feeds = make_file_feeds(loaded.source, declared)
        return replace(job, files=(loaded.path,), feeds=feeds, declared=declared)
    require("executorch", "executorch")
    from layerscope._convert import capture
    from layerscope._readers.pytorch.live import find_precision

    progress.step(f"Converting {loaded.name} for ExecuTorch")
    feeds = _readers.feeds(loaded)
    samples, warnings = conversion.calibration_samples(target, feeds)
    with (
        conversion.converting(loaded, target.runtime),
        capture.flat_call(loaded, half=target.fp16) as (flat, inputs),
    ):
        program = capture.export_program(flat, inputs)
        parts = [Path(__file__), versions("torch", "executorch", "torchao"), samples]
        parts += [capture.program_content(program), capture.input_types(inputs)]
        made, facts = build_cached(parts, folder, partial(_lower, program, samples))
    return replace(
        job,
        files=(made / _FILE,),
        feeds=feeds,
        converted=True,
        precision="int8" if target.int8 else "float16" if target.fp16 else find_precision(loaded),
        warnings=warnings,
        context=facts["calls"],
    )


def _declared(path: Path) -> list[Port] | None:
    if not importlib.util.find_spec("executorch"):
        return None
    try:
        with silence(native=True):
            from layerscope._worker.adapters.executorch import declared_inputs

            found = declared_inputs(str(path))
    except (RuntimeError, ValueError) as error:
        raise LayerscopeError(
            f"Can't read {path} as an ExecuTorch program ({describe(error, 160)}). Export it again."
        ) from error
    return [Port.of(f"input_{place}", *one) for place, one in enumerate(found)]


def _lower(program: Any, samples: Sequence[Mapping[str, Array]], folder: Path) -> Metadata:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    program = _quantize(program, samples) if samples else program
    edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    lowered = edge.to_executorch()
    _check_operators(lowered.executorch_program.execution_plan[0].operators)
    with (folder / _FILE).open("wb") as file:
        lowered.write_to_file(file)
    return {"calls": calls_of(lowered.exported_program().graph_module)}


def _quantize(program: Any, samples: Sequence[Mapping[str, Array]]) -> Any:
    """Static, with a scale for each channel of a weight."""
    import torch
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    from layerscope._convert.capture import tensors

    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True)
    quantizer = xnnpack.XNNPACKQuantizer().set_global(config)
    observed = prepare_pt2e(copy.deepcopy(program.module()), quantizer)
    for sample in samples:
        observed(*tensors(sample))
    return torch.export.export(convert_pt2e(observed), tensors(samples[0]), strict=False)


def _check_operators(operators: Sequence[Any]) -> None:
    """The runtime would say only that some operator is missing."""
    known = set(importlib.import_module(_BINDINGS)._get_operator_names())
    names = [".".join(filter(None, (one.name, one.overload))) for one in operators]
    if missing := [name for name in names if name not in known and "quantized" not in name]:
        raise conversion.unsupported(missing)
