"""LiteRT: .tflite files, and PyTorch models through litert-torch, here or in another Python."""

import importlib
import importlib.util
import struct
import tempfile
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

from layerscope import _readers
from layerscope._base import progress
from layerscope._base.errors import LayerscopeError
from layerscope._convert import conversion
from layerscope._convert.cache import Metadata, build_cached, versions
from layerscope._records import main_precision
from layerscope._request import Loaded, Port, Target
from layerscope._request.binding import make_file_feeds
from layerscope._sessions.job import Job

_FILE = "model.tflite"


def prepare(job: Job, folder: Path) -> Job:
    loaded, target = job.loaded, job.target
    if loaded.format == "litert":
        assert loaded.path
        conversion.refuse_precision_flags_for_native_file(loaded, target)
        declared, precision = _read(loaded.path)
        return replace(
            job,
            files=(loaded.path,),
            feeds=make_file_feeds(loaded.source, declared),
            precision=precision,
        )
    conversion.refuse_precision_flags(
        target,
        "LiteRT models are converted in float32 here. Quantise the exported file with "
        "ai-edge-quantizer and give that, or use --runtime executorch.",
    )
    file = _convert_cached(loaded, target, folder)
    feeds, options = _readers.feeds(loaded), {"numbered": True}
    return replace(
        job, files=(file,), feeds=feeds, options=options, converted=True, precision=_read(file)[1]
    )


def _convert_cached(loaded: Loaded, target: Target, folder: Path) -> Path:
    from layerscope._convert import capture

    names_the_boards = target.is_remote and not target.runner
    python = conversion.find_interpreter(None if names_the_boards else target.python)
    if not (install := conversion.identify_install(python, "litert_torch", folder)):
        raise LayerscopeError(
            f"Converting {loaded.name} for LiteRT needs litert-torch, which {python} lacks. It "
            "pins its own LiteRT, so install it in another environment and give that one's "
            "--python. For an ssh board, use layerscope export first and give the .tflite file."
        )
    progress.step(f"Converting {loaded.name} for LiteRT")
    with conversion.converting(loaded, target.runtime), capture.flat_call(loaded) as (flat, inputs):
        program = capture.export_program(flat, inputs)
        parts = [Path(__file__), versions("torch"), install]
        parts += [capture.program_content(program), capture.input_types(inputs)]
        return build_cached(parts, folder, partial(_convert, program, python))[0] / _FILE


def _convert(program: Any, python: str, made: Path) -> Metadata:
    import torch

    with tempfile.TemporaryDirectory(dir=made.parent) as work:
        source = Path(work, "model.pt2")
        torch.export.save(program, source)
        request = {"model": source, "output": made / _FILE}
        conversion.run_script("to_litert", request, Path(work), python)
    return {}


def _read(path: Path) -> tuple[list[Port] | None, str | None]:
    """The inputs and the dtype of most of the weights. A runner needs neither, nor the package."""
    if not importlib.util.find_spec("ai_edge_litert"):
        return None, None
    schema = importlib.import_module("ai_edge_litert.schema_py_generated")
    dtypes = {code: name.lower() for name, code in vars(schema.TensorType).items()}
    try:
        model = schema.Model.GetRootAs(path.read_bytes())
        graph = model.Subgraphs(0)
        tensors = [graph.Tensors(place) for place in range(graph.TensorsLength())]
        inputs = [tensors[graph.Inputs(place)] for place in range(graph.InputsLength())]
        weights = []
        for tensor in tensors:
            stored = model.Buffers(tensor.Buffer())
            if stored.DataLength() or stored.Size():
                weights.append((dtypes[tensor.Type()], prod(_shape(tensor))))
        declared = [
            Port.of(
                (one.Name() or b"").decode() or f"input_{place}", _shape(one), dtypes[one.Type()]
            )
            for place, one in enumerate(inputs)
        ]
    except (struct.error, AttributeError, LookupError, TypeError, ValueError) as error:
        raise LayerscopeError(
            f"{path} is a truncated or damaged LiteRT model. Convert or download it again."
        ) from error
    return declared, main_precision(weights)


def _shape(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor.Shape(place) for place in range(tensor.ShapeLength()))
