"""What the readers of ncnn, LiteRT and OpenVINO files share: checks, inputs and stored values."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from importlib.util import find_spec
from math import prod
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from layerscope._analysis.weights import weight_values
from layerscope._base import progress
from layerscope._base.errors import LayerscopeError, RunError, install_command
from layerscope._readers.formats import FORMATS
from layerscope._records import MAX_OPERATORS, Shape, WeightValues
from layerscope._request import Array, Loaded, Source
from layerscope._request.binding import Binding, bind_inputs, require_sizes
from layerscope._request.ports import Port

A = TypeVar("A")
T = TypeVar("T")

MAX_TEXT_BYTES = 2**28
"""The largest .param or .xml file that is read."""
MAX_RANK = 16
MAX_ELEMENTS = 2**56
RUNTIME_TIMEOUT_S = 120

MALFORMED = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, struct.error)
"""What reading raises on a file whose content breaks its format."""


class DamageError(ValueError):
    """The file breaks its format. The message completes "The model is damaged: ..."."""


class UnresolvedError(Exception):
    """A rule needs a shape that is not known, or meets a variant that it does not cover."""


@contextmanager
def refuse_damage(path: Path, format_name: str) -> Iterator[None]:
    try:
        yield
    except (*MALFORMED, RecursionError) as error:
        cause = f": {error}" if isinstance(error, DamageError) else ""
        title = FORMATS[format_name].title.partition(" ")[2]
        raise LayerscopeError(
            f"{path} is a truncated or damaged {title}{cause}. Convert or download it again."
        ) from error


def check_shape(dims: Sequence[int], name: str) -> Shape:
    if len(dims) > MAX_RANK or min(dims, default=0) < 0 or prod(dims) > MAX_ELEMENTS:
        raise DamageError(f"{name[:80]} has an impossible shape")
    return tuple(dims)


def check_count(count: int) -> int:
    if count > MAX_OPERATORS:
        raise DamageError(f"it has more than {MAX_OPERATORS:,} operators or tensors")
    return count


def load_file(source: Source, format_name: str, ports: Sequence[Port]) -> Loaded:
    """Check the inputs given. Dimensions may stay free until the model is counted or run."""
    notes = tuple(bind_inputs(ports, source, resizable=True).notes)
    return Loaded(source.model.name, format_name, source, path=source.model, notes=notes)


def bind_sizes(loaded: Loaded, ports: Sequence[Port]) -> Binding:
    """Give every input its shape, or refuse. These runtimes accept other sizes than declared."""
    binding = bind_inputs(ports, loaded.source, resizable=True)
    require_sizes(binding)
    return binding


class Extent(NamedTuple):
    """Where a file holds the values of a tensor."""

    path: Path
    offset: int
    nbytes: int

    def read(self, dtype: str) -> Array:
        """Read the values as a flat array. 4-bit integers are unpacked."""
        raw = np.fromfile(self.path, np.uint8, self.nbytes, offset=self.offset)
        if dtype == "bfloat16":  # the upper half of a float32
            return (raw.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        if dtype in ("int4", "uint4"):
            return np.asarray(np.stack([raw << 4, raw], -1).ravel().view(dtype[:-1] + "8") >> 4)
        return raw.view(dtype)

    def statistics(self, dtype: str, elements: int) -> WeightValues | None:
        """Summarise the values. Those that a sparse tensor leaves out are zeros."""
        if dtype not in (*np.sctypeDict, "bfloat16", "int4", "uint4"):
            return None
        values = self.read(dtype)[:elements]
        return weight_values(np.pad(values, (0, elements - values.size)))


def ask_runtime(
    loaded: Loaded, package: str, function: Callable[[str, A], T], make_inputs: Callable[[], A]
) -> tuple[T | None, list[str]]:
    """Get the shapes that a file does not state from its runtime, or else a warning.

    The runtime has a process of its own, because a damaged model can crash it.
    """
    unknown = "The file does not state all shapes for this input, so some layers are uncounted."
    if not find_spec(package):
        return None, [f"{unknown} Its runtime finds them: {install_command(loaded.format)}"]
    from layerscope._base.child import Child

    progress.step(f"Finding the shapes of {loaded.name} with its runtime")
    try:
        with closing(Child(RUNTIME_TIMEOUT_S)) as child:
            return child.call(function, str(loaded.path), make_inputs()), []
    except RunError as error:
        return None, [f"{unknown} Check --input, because its runtime failed too: {error}"]
