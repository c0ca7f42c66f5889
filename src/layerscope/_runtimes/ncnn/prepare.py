"""Converts a model for ncnn with pnnx, or takes a .param file as it is."""

import importlib.util
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from layerscope import _readers
from layerscope._base import progress
from layerscope._base.errors import LayerscopeError, RunError, missing_extra
from layerscope._convert import conversion
from layerscope._convert.cache import Metadata, build_cached, versions
from layerscope._convert.to_onnx import as_onnx
from layerscope._readers.ncnn.param import read_layers
from layerscope._readers.ncnn.weights import weights_file
from layerscope._request import Array, Loaded
from layerscope._sessions.job import Job

# fmt: off
_PNNX_TYPES = {
    "float32": "f32", "float64": "f64", "float16": "f16", "int64": "i64", "int32": "i32",
    "int16": "i16", "int8": "i8", "uint8": "u8", "bool": "bool",
}
# fmt: on


def prepare(job: Job, folder: Path) -> Job:
    loaded, target = job.loaded, job.target
    conversion.refuse_precision_flags(
        target,
        "ncnn quantises with ncnn2table and ncnn2int8, which its wheel lacks. Run those on the "
        "exported model and give their .param file, or use --runtime executorch.",
        fp16=False,
    )
    if loaded.format == "ncnn":
        return _prepare_native(job)
    # pnnx reads traces only, and crashes on a module that was scripted.
    if loaded.format == "onnx" or hasattr(loaded.module, "inlined_graph"):
        return _convert_model(job, as_onnx(loaded, folder), folder)
    try:
        return _convert_model(job, loaded, folder)
    except RunError as error:
        try:
            job = _convert_model(job, as_onnx(loaded, folder), folder)
        except LayerscopeError:
            raise error from None
    return replace(job, notes=("The direct conversion failed, so this one went through ONNX.",))


def _convert_model(job: Job, model: Loaded, folder: Path) -> Job:
    loaded, target, pnnx = job.loaded, job.target, _pnnx()
    progress.step(f"Converting {loaded.name} for ncnn")
    feeds = _readers.feeds(model)
    arguments = [f"inputshape={_shapes(feeds)}", f"fp16={target.fp16:d}"]
    with conversion.converting(loaded, target.runtime):
        name, save, content, warnings = _source(model)
        parts = [
            Path(__file__),
            versions("torch", "pnnx"),
            pnnx.stat().st_mtime,
            arguments,
            content,
        ]
        made, facts = build_cached(
            parts, folder, partial(_convert, [str(pnnx), name, *arguments], save)
        )
    return replace(
        job,
        files=(made / "model.param", made / "model.bin"),
        feeds=feeds,
        options={**facts, "fp16": target.fp16},
        converted=True,
        precision="float16" if target.fp16 else "float32",
        warnings=warnings,
    )


def _pnnx() -> Path:
    """Its Python package only wraps the program, and would import torch."""
    package = importlib.util.find_spec("pnnx")
    beside = str(Path(package.origin).parent) if package and package.origin else None
    if not (found := shutil.which("pnnx", path=beside)):
        raise missing_extra("pnnx", "ncnn")
    return Path(found)


def _shapes(feeds: Mapping[str, Array]) -> str:
    return ",".join(
        f"[{','.join(map(str, array.shape))}]{_PNNX_TYPES.get(array.dtype.name, 'f32')}"
        for array in feeds.values()
    )


def _source(loaded: Loaded) -> tuple[str, Callable[[str], None], Any, tuple[str, ...]]:
    """The name of a file for pnnx, a way to write it, its content for the cache, and warnings."""
    if loaded.format == "onnx":
        import onnx

        from layerscope._onnx.file import onnx_files

        path = loaded.path
        assert path
        return "source.onnx", lambda to: onnx.save(onnx.load(path), to), onnx_files(path), ()
    from layerscope._convert import capture

    with capture.flat_call(loaded) as (flat, inputs):
        module, warnings = capture.trace_module(flat, inputs)
        return "source.pt", module.save, capture.script_content(module), warnings


def _convert(command: Sequence[str], save: Callable[[str], None], made: Path) -> Metadata:
    with tempfile.TemporaryDirectory(dir=made.parent) as name:
        work = Path(name)
        save(str(work / command[1]))
        said = conversion.run_tool("pnnx", command, work)
        if not (work / "source.ncnn.param").exists():
            raise conversion.ConverterError(f"pnnx failed: {conversion.error_tail(said)}")
        for suffix in ("param", "bin"):
            shutil.move(work / f"source.ncnn.{suffix}", made / f"model.{suffix}")
        example = (work / "source_ncnn.py").read_text(errors="replace")
    # pnnx leaves an operator that ncnn lacks in the file, under PyTorch's name.
    types = [layer.type for layer in read_layers(made / "model.param")]
    if foreign := [name for name in types if not name.isalnum()]:
        raise conversion.unsupported(foreign)
    return {"inputs": _batch_axes(example, "in"), "outputs": _batch_axes(example, "out")}


def _batch_axes(example: str, side: str) -> dict[str, int | None]:
    """ncnn keeps the batch apart from a blob's shape. Only pnnx's example says where it was."""
    axes: dict[str, int | None] = {}
    for name, call in re.findall(rf"(?:Mat|from_numpy)\((?:np.array\()?({side}\d+)(.*)", example):
        axis = re.search(r"(?:batch_index=|squeeze\()(\d\d?)\b", call)
        axes[name] = int(axis[1]) if axis else None
    return axes


def _prepare_native(job: Job) -> Job:
    loaded, target = job.loaded, job.target
    assert loaded.path
    feeds, weights = _readers.feeds(loaded), weights_file(loaded.path)
    quantized = any(
        layer.settings.get(8, "0") != "0"
        for layer in read_layers(loaded.path)
        if layer.type in ("Convolution", "ConvolutionDepthWise", "InnerProduct")
    )
    axes = {name: 0 if array.ndim > 1 else None for name, array in feeds.items()}
    missing = f"The model has no {loaded.path.stem}.bin beside it, so its weights are zeros."
    return replace(
        job,
        files=(loaded.path, weights) if weights else (loaded.path,),
        feeds=feeds,
        options={"inputs": axes, "fp16": target.fp16},
        precision="int8" if quantized else "float16" if target.fp16 else "float32",
        warnings=() if weights else (missing,),
    )
