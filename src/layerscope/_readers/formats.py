"""Recognises a model by its content, without importing a framework."""

import re
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from layerscope._base.errors import LayerscopeError
from layerscope._base.files import check_input_file


class Format(NamedTuple):
    title: str
    reader: str | None  # the package under `_readers`; None where a file can only be run
    takes_weights: bool = False  # whether --checkpoint and the like apply


FORMATS: Mapping[str, Format] = {
    "torch": Format("a PyTorch module", "pytorch", True),
    "torchscript": Format("a TorchScript file", "pytorch", True),
    "pt2": Format("a torch.export file", "pytorch", True),
    "torch-pickle": Format("a file from torch.save", "pytorch", True),
    "onnx": Format("an ONNX model", "onnx"),
    "paddle": Format("a Paddle layer", "paddle", True),
    "paddle-inference": Format("a Paddle inference model", "paddle"),
    "pytorch-mobile": Format("a PyTorch Mobile file", "pytorch"),
    "executorch": Format("an ExecuTorch program", None),
    "litert": Format("a LiteRT model", "litert"),
    "ncnn": Format("an ncnn model", "ncnn"),
    "openvino": Format("an OpenVINO model", "openvino"),
    "rknn": Format("an RKNN model", None),
}

TORCH_FORMATS = ("torch", "torchscript", "pt2", "torch-pickle")

BARE_WEIGHTS = (
    "holds weights only (a state_dict), not a model. Name the model and pass the weights with "
    "--checkpoint, such as: net.py:Net --checkpoint {path}"
)
_HEAD_BYTES = 65536
_SUFFIXES = {".tflite": "litert", ".param": "ncnn", ".xml": "openvino"}


def object_format(model: object) -> str:
    torch, paddle = sys.modules.get("torch"), sys.modules.get("paddle")
    if torch and isinstance(model, torch.nn.Module | torch.export.ExportedProgram):
        return "torch"
    if paddle and isinstance(model, paddle.nn.Layer | paddle.Model):
        return "paddle"
    if type(model).__name__ == "ModelProto":
        return "onnx"
    if isinstance(model, Mapping):
        raise LayerscopeError(f"This dict {BARE_WEIGHTS.format(path='FILE')}")
    if isinstance(model, type):
        raise LayerscopeError(f"{model.__name__} is a class. Pass an instance: {model.__name__}().")
    raise LayerscopeError(
        f"This {type(model).__name__} is not a model. Give a torch.nn.Module, a paddle.nn.Layer, "
        "the path of a model file or a name such as torchvision:resnet18."
    )


def file_format(path: Path) -> str:
    if not check_input_file(path, "model").is_file():
        raise LayerscopeError(f"{path} is a pipe or a device. Save the model to a file first.")
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    _refuse_companion_file(path)
    if head.startswith(b"PK\x03\x04"):
        return _archive_format(path)
    if found := _signed_format(head):
        return found
    if head[8:10] == b'{"' and head[5:8] == b"\0\0\0":  # safetensors: a length, then JSON
        raise LayerscopeError(f"{path} {BARE_WEIGHTS.format(path=path)}")
    if head.startswith(b"version https://git-lfs"):
        raise LayerscopeError(f"{path} is a Git LFS pointer, not the model. Run: git lfs pull")
    if path.suffix.lower() in _SUFFIXES:  # its reader says what is wrong with it
        return _SUFFIXES[path.suffix.lower()]
    if path.suffix == ".pdmodel" or (head[:1] == b"\x0a" and b"\x08\x00\x10\xff" in head[:16]):
        return "paddle-inference"  # a ProgramDesc starts with block 0, whose parent is -1
    if head[0] == 0x08 or path.suffix.lower() == ".onnx":  # ir_version is a model's first field
        return "onnx"
    if path.name == "config.json":
        raise LayerscopeError(f"Name a Hugging Face model by its folder: {path.parent}")
    if re.match(rb'\s*\{\s*"schema"', head):
        raise LayerscopeError(f"{path} is a saved report, not a model. Use layerscope show on it.")
    if path.suffix == ".py":
        raise LayerscopeError(f"Name the class or function that builds the model: {path}:Name")
    raise LayerscopeError(
        f"{path} is not a model that layerscope knows. Give an ONNX, TorchScript, .pt2, Paddle, "
        "ExecuTorch, LiteRT, ncnn, OpenVINO or RKNN file; for a timing log, use layerscope explain."
    )


def _refuse_companion_file(path: Path) -> None:
    """Refuse the files that accompany a model. Only their names identify them."""
    if path.name.endswith(".param.bin"):
        raise LayerscopeError(f"{path} was made by ncnn2mem. Give the text .param file instead.")
    if path.suffix == ".pdparams":
        raise LayerscopeError(f"{path} {BARE_WEIGHTS.format(path=path)}")
    models = f"{path.stem}.json or {path.stem}.pdmodel" if path.suffix == ".pdiparams" else ""
    for model in map(path.with_suffix, (".param", ".xml") if path.suffix == ".bin" else ()):
        models = model.name if model.is_file() else models
    if models:
        raise LayerscopeError(f"{path} holds weights only. Give the {models} beside it.")


def _signed_format(head: bytes) -> str | None:
    text = head.lstrip(b"\xef\xbb\xbf \t\r\n")
    signs = {
        "litert": head[4:8] == b"TFL3",
        "executorch": head[4:6] == b"ET" and head[6:8].isdigit(),
        "pytorch-mobile": head[4:8] == b"PTMF",
        "rknn": head.startswith((b"RKNN", b"CYPTRKNN")),
        "ncnn": text.startswith(b"7767517"),
        "openvino": text.startswith((b"<?xml", b"<net")) and b"<layers" in head,
        "paddle-inference": text.startswith(b"{") and b'"base_code"' in head,
        "torch-pickle": head[0] == 0x80 and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"),
    }
    return next((name for name, found in signs.items() if found), None)


def _archive_format(path: Path) -> str:
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.rpartition("/")[2] for name in archive.namelist()}
    except (zipfile.BadZipFile, OSError, ValueError) as error:
        raise LayerscopeError(
            f"{path} is a truncated or damaged archive. Save or download it again."
        ) from error
    if names & {"archive_format", "serialized_exported_program.json"}:
        return "pt2"
    if "bytecode.pkl" in names:
        return "pytorch-mobile"
    if "constants.pkl" in names:
        return "torchscript"
    if "data.pkl" in names:
        return "torch-pickle"
    raise LayerscopeError(f"{path} is a zip archive, not a model. Unpack it and name the model.")
