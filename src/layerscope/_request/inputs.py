"""Parses `--input` and the `input` argument, and makes arrays that fit them."""

import os
import re
import unicodedata
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from layerscope._base.errors import LayerscopeError, describe
from layerscope._base.files import check_input_file
from layerscope._records import DTYPE_BITS, Shape

if TYPE_CHECKING:
    from numpy.typing import NDArray

Array: TypeAlias = "NDArray[Any]"

MAX_ELEMENTS = 2**40
"""The most values in one input, when only its shape is needed."""
MAX_ARRAY_BYTES = 8 * 10**9
"""The largest input that is really made."""

ARRAY_SUFFIXES = (".npy", ".npz")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".gif", ".tif", ".tiff", ".ppm", ".pgm")
SOUND_SUFFIXES = (".wav", ".flac", ".ogg")
_SAMPLE_SUFFIXES = (*IMAGE_SUFFIXES, *SOUND_SUFFIXES, ".txt", ".csv", ".tsv", ".jsonl")

_FORMS = "such as 1x3x224x224, input_ids=1x128:int64, [3x320x320], data.npy or photo.jpg"
_VALUE = re.compile(r"true|false|0|[-+]?(\d+\.\d*|\.\d+|\d+(?=e))(e[-+]?\d+)?", re.IGNORECASE)
# fmt: off
_DTYPE_ALIASES = {
    "float": "float32", "fp32": "float32", "f32": "float32", "half": "float16", "fp16": "float16",
    "f16": "float16", "bf16": "bfloat16", "double": "float64", "fp64": "float64", "f64": "float64",
    "long": "int64", "i64": "int64", "int": "int32", "i32": "int32", "i8": "int8", "u8": "uint8",
}
# fmt: on


@dataclass(frozen=True)
class InputSpec:
    """One input. `dtype` is None where the model should decide.

    `data` holds the user's own values, as a numpy array or a framework's tensor. A list of
    tensors has its members in `items` and no shape of its own. A `file`, such as an image, is
    read only once the model is known.
    """

    shape: Shape = ()
    name: str | None = None
    dtype: str | None = None
    data: Any = field(default=None, compare=False, repr=False)
    items: "tuple[InputSpec, ...]" = ()
    file: str | None = None


def parse_inputs(value: object) -> tuple[InputSpec, ...]:
    """Parse a shape, a text form, a path, an array or tensor, or a list or dict of those."""
    specs = () if value is None else tuple(_parse_value(value))
    names = [spec.name for spec in specs if spec.name]
    if twice := {name for name in names if names.count(name) > 1}:
        raise LayerscopeError(f"The input {min(twice)} is given twice. Give each input once.")
    return specs


def _parse_value(value: object) -> list[InputSpec]:
    if isinstance(value, InputSpec):
        return [value]
    if isinstance(value, str | os.PathLike):
        return _parse_text(os.fspath(value))
    if isinstance(value, Mapping):
        return [_name_input(str(name), _parse_value(item), item) for name, item in value.items()]
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        dtype = str(value.dtype).rpartition(".")[2].lower()
        return [InputSpec(tuple(map(int, value.shape)), dtype=dtype, data=value)]
    if isinstance(value, tuple | list):
        if value and all(dim is None or isinstance(dim, int | float | Integral) for dim in value):
            return [InputSpec(_check_shape(value, str(tuple(value))))]
        return [spec for item in value for spec in _parse_value(item)]
    raise LayerscopeError(
        f"{value!r:.60} is not an input. Give a shape such as (1, 3, 224, 224), a tensor, or a "
        "dict of them by name; pass any other argument of the model through args= and kwargs=."
    )


def _name_input(name: str, specs: list[InputSpec], given: object) -> InputSpec:
    nested = isinstance(given, list) and given and not isinstance(given[0], Integral)
    if nested or len(specs) > 1:
        return InputSpec(name=name, items=tuple(specs))
    return replace(specs[0], name=name) if specs else InputSpec(name=name)


def _parse_text(text: str) -> list[InputSpec]:
    name, _, form = ("", "", text) if os.path.isfile(text) else text.strip().rpartition("=")
    form = form.strip()
    is_folder = os.path.isdir(os.path.expanduser(form)) and not re.fullmatch(r"[\dx]+", form)
    if form.lower().endswith(_SAMPLE_SUFFIXES) or ".py:" in form or is_folder:
        specs = [InputSpec(file=form)]
    elif name and _VALUE.fullmatch(form):
        specs = [_parse_scalar(form.lower())]
    elif form.lower().endswith(ARRAY_SUFFIXES) or os.path.isfile(form):
        specs = _read_file(form)
        if name and len(specs) > 1:
            raise LayerscopeError(f"{form} names its own arrays. Leave out '{name}='.")
    elif listed := re.fullmatch(r"\[(.*[xX×].*)\](:\w+)?", _to_ascii(form)):
        members = [member.strip() for member in listed[1].split(",")]
        forms = [member if ":" in member else member + (listed[2] or "") for member in members]
        specs = [InputSpec(items=tuple(map(_parse_shape, forms)))]
    else:
        specs = [_parse_shape(_to_ascii(form))]
    return [replace(spec, name=name.strip()) for spec in specs] if name else specs


def _to_ascii(form: str) -> str:
    """Replace the full-width commas, brackets and digits that Chinese and Japanese input gives."""
    return unicodedata.normalize("NFKC", form).replace("、", ",")


def _parse_scalar(form: str) -> InputSpec:
    """Read a value that can't be a shape. Whether 16000 is one depends on the model."""
    import numpy as np

    value = {"true": True, "false": False, "0": 0}.get(form)
    return _parse_value(np.array(np.float32(form) if value is None else value))[0]


def _parse_shape(form: str) -> InputSpec:
    dims, _, dtype = form.partition(":")
    dims = dims.strip("()[] ").rstrip(",")
    parts = [] if dims == "scalar" else [part.strip() for part in re.split(r"[xX×*,]", dims)]
    if not all(re.fullmatch(r"-?[0-9]{1,30}", part) for part in parts):
        raise LayerscopeError(f"Can't read the input '{form}'. Write it with numbers, {_FORMS}.")
    shape = _check_shape([int(part) for part in parts], form)
    return InputSpec(shape, dtype=dtype_name(dtype) if dtype else None)


def dtype_name(text: str) -> str:
    name = text.strip().lower()
    name = _DTYPE_ALIASES.get(name, name)
    if name not in DTYPE_BITS:
        raise LayerscopeError(
            f"'{text}' is not a data type. Use float32, float16, bfloat16, float64, int64, int32, "
            "int8, uint8 or bool."
        )
    return name


def _check_shape(dims: Sequence[object], shown: str) -> Shape:
    shape = tuple(int(dim) if isinstance(dim, Integral) else -1 for dim in dims)
    if min(shape, default=0) < 0:
        raise LayerscopeError(
            f"The input shape {shown} has a negative or missing dimension. "
            "Give each one its size, the batch included, such as 1x3x224x224."
        )
    if shape and shape[0] == 0:
        raise LayerscopeError(f"The input shape {shown} is empty. Give a batch of 1 or more.")
    if prod(dim or 1 for dim in shape) > MAX_ELEMENTS:
        raise LayerscopeError(
            f"The input shape {shown} has more than {MAX_ELEMENTS:,} values. Check its dimensions."
        )
    return shape


def _read_file(name: str) -> list[InputSpec]:
    return [
        replace(_parse_value(array)[0], name=None if is_unnamed(key) else key)
        for key, array in read_arrays(check_input_file(name, "input")).items()
    ]


def is_unnamed(key: str) -> bool:
    """Whether numpy made this name up: it calls unnamed arrays arr_0, arr_1 and so on."""
    return bool(re.fullmatch(r"arr_\d+", key))


def read_arrays(path: Path) -> dict[str, Array]:
    """Read the arrays of an .npz by name. The one array of an .npy is called arr_0."""
    import numpy as np

    try:
        content = np.load(path, allow_pickle=False)
        if isinstance(content, np.ndarray):
            return {"arr_0": content}
        with content:
            return {key: np.asarray(array) for key, array in content.items()}
    except (ValueError, OSError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        raise LayerscopeError(
            f"{path} is not a whole .npy or .npz file of numbers ({describe(error, 120)}). "
            "Write it with numpy.save or numpy.savez."
        ) from error


def make_array(spec: InputSpec, dtype: str = "float32", seed: int = 0) -> Array:
    """Return the spec's own data, or seeded values. `dtype` is used if the spec has none.

    Floats are standard normal. Bytes span their range, as in an image. Other integers are 0 or
    1, which any embedding accepts, and a mask or a length is all ones.
    """
    import numpy as np

    if spec.data is not None:
        data = spec.data
        return np.asarray(data.detach().cpu().numpy() if hasattr(data, "detach") else data)
    dtype = spec.dtype or dtype
    if prod(spec.shape) * DTYPE_BITS.get(dtype, 32) // 8 > MAX_ARRAY_BYTES:
        raise LayerscopeError(
            f"An input of shape {spec.shape} takes more than {MAX_ARRAY_BYTES // 10**9} GB. "
            "Use a smaller shape."
        )
    random = np.random.default_rng(seed)
    if dtype == "bool" or re.search("mask|length", spec.name or "", re.IGNORECASE):
        values = np.ones(spec.shape, np.float32)
    elif dtype in ("uint8", "int8"):
        values = random.integers(0, 256, spec.shape, np.uint8)
    elif "int" in dtype:
        values = random.integers(0, 2, spec.shape, np.uint8)
    else:
        values = random.standard_normal(spec.shape, np.float32)
    # numpy has no bfloat16 or float8: the caller's framework casts those.
    return np.asarray(values).astype(dtype if dtype in np.sctypeDict else "float32", copy=False)
