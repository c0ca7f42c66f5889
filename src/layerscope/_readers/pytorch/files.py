"""Opens TorchScript and torch.export files. Running code from one needs the user's trust."""

import ast
import io
import json
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

from layerscope._base.errors import LayerscopeError, describe, require
from layerscope._readers.pytorch.pickles import TRUST


def _open_error(path: Path, what: str, error: BaseException) -> LayerscopeError:
    return LayerscopeError(
        f"Can't open {path} as {what} ({describe(error, 200)}). If it is complete, it needs the "
        "torch release and the operator libraries that wrote it; otherwise save it again."
    )


def check_archive(path: Path) -> None:
    """Verify a file's checksums. torch ignores them, and would load wrong weights or crash."""
    if not zipfile.is_zipfile(path):
        return
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                with archive.open(member) as content:
                    while member.CRC and content.read(2**22):  # torch can leave the checksum out
                        pass
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError) as error:
        raise LayerscopeError(
            f"{path} is damaged ({describe(error, 160)}). Save or download it again."
        ) from error


def open_script(path: Path) -> nn.Module:
    def load() -> nn.Module:
        return torch.jit.load(str(path), map_location="cpu")

    try:
        try:
            return load()
        except RuntimeError as error:
            if "torchvision::" not in str(error):
                raise
        require("torchvision", "torchvision")  # importing it registers its operators
        return load()
    except LayerscopeError:
        raise
    except Exception as error:
        raise _open_error(path, "TorchScript", error) from error


def open_export(path: Path, *, trust: bool) -> torch.export.ExportedProgram:
    try:
        with zipfile.ZipFile(path) as archive:
            if any("/aotinductor/" in name for name in archive.namelist()):
                raise LayerscopeError(
                    f"{path} is compiled by AOTInductor, so its layers are gone. "
                    "Give the file that torch.export.save wrote."
                )
            if not trust and (unsafe_part := next(_executable_parts(archive), None)):
                raise LayerscopeError(
                    f"{path} holds {unsafe_part}, which can run any code. {TRUST}"
                )
            if any(b"torch.ops.torchvision." in text for text in _json_members(archive).values()):
                require("torchvision", "torchvision")
        with path.open("rb") as file:
            return torch.export.load(file)
    except LayerscopeError:
        raise
    except Exception as error:
        raise _open_error(path, "a torch.export program", error) from error


def _json_members(archive: zipfile.ZipFile) -> dict[str, bytes]:
    """Read the JSON members. torch reads any file under models/ as a program."""
    wanted = r"(^|/)(models/.+|data/.+_config\.json|serialized_\w+\.json)$"
    return {n: archive.read(n) for n in archive.namelist() if re.search(wanted, n, re.IGNORECASE)}


def _executable_parts(archive: zipfile.ZipFile) -> Iterator[str]:
    """Yield what torch.export.load would unpickle without limits, or evaluate as Python."""
    names = [name.lower() for name in archive.namelist()]
    if len(set(names)) < len(names):
        yield "two members of one name"
    for name in archive.namelist():
        is_pickle = name.lower().endswith(".pt") and archive.getinfo(name).file_size
        if is_pickle and not _is_plain_pickle(archive.read(name)):
            yield f"pickled objects ({name})"
    for text in _json_members(archive).values():
        for key, value in _json_leaves(json.loads(text)):
            if key == "use_pickle" and value:
                yield "pickled weights or constants"
            elif isinstance(value, str) and not _is_safe_text(key, value):
                yield f"the unexpected text {value[:60]!r}"


def _is_plain_pickle(content: bytes) -> bool:
    try:
        torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception:
        return False
    return True


def _json_leaves(value: object, key: str = "") -> Iterator[tuple[str, object]]:
    if isinstance(value, dict):
        for name, member in value.items():
            yield from _json_leaves(member, name)
    elif isinstance(value, list):
        for member in value:
            yield from _json_leaves(member, key)
    else:
        yield key, value


def _is_safe_text(key: str, text: str) -> bool:
    """Check a text. Names go into generated Python, and dynamic sizes go through eval."""
    if key == "expr_str":
        return all(map(_is_arithmetic, ast.walk(ast.parse(text, mode="eval"))))
    if key in ("target", "as_operator"):
        return bool(
            re.fullmatch(r"(torch\.ops\.\w+\.|torch\.(sym)?_|_operator\.|math\.)[\w.]+", text)
        )
    if key == "path_name":
        return bool(re.fullmatch(r"(weight|tensor)_\d+", text))
    return not re.search("(^|_)names?$", key) or bool(re.fullmatch(r"[\w.\-/ ]*", text))


def _is_arithmetic(node: ast.AST) -> bool:
    if isinstance(node, ast.Name):
        return bool(re.fullmatch(r"[A-Z]\w*|[a-z]{1,2}\d+|floor|ceiling|oo|true|false", node.id))
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return bool(re.fullmatch(r"[a-z]{1,2}\d+|[-+.e\d]+", node.value))
    return not isinstance(node, ast.Attribute | ast.Lambda | ast.JoinedStr | ast.Subscript)
