"""LiteRT: .tflite files, and PyTorch models through litert-torch, here or in another Python."""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from layerscope import _readers
from layerscope._base import progress
from layerscope._base.errors import LayerscopeError
from layerscope._convert import conversion
from layerscope._convert.cache import Metadata, build_cached, versions
from layerscope._readers.litert import find_precision, input_ports
from layerscope._request import Loaded, Target
from layerscope._sessions.job import Job

_FILE = "model.tflite"


def prepare(job: Job, folder: Path) -> Job:
    loaded, target = job.loaded, job.target
    if loaded.format == "litert":
        assert loaded.path
        conversion.refuse_precision_flags_for_native_file(loaded, target)
        feeds, precision = _readers.feeds(loaded), find_precision(loaded.path)
        job = replace(job, declared=input_ports(loaded))
        return replace(job, files=(loaded.path,), feeds=feeds, precision=precision)
    conversion.refuse_precision_flags(
        target,
        "LiteRT models are converted in float32 here. Quantise the exported file with "
        "ai-edge-quantizer and give that, or use --runtime executorch.",
    )
    file = _convert_cached(loaded, target, folder)
    feeds, options = _readers.feeds(loaded), {"numbered": True}
    return replace(
        job,
        files=(file,),
        feeds=feeds,
        options=options,
        converted=True,
        precision=find_precision(file),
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
