"""An input as a model file declares it."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from layerscope._base import units
from layerscope._base.shell import join_command

Dim = int | str
"""A size, or the symbol of a free dimension ("?" if it has none)."""

_NOT_BATCH = re.compile(r"seq|len|time|frame|sample|token|height|width|^[hwtsl]$", re.IGNORECASE)


class Port(NamedTuple):
    """A declared input. `dims` is None if the rank is unknown.

    For a sequence, `dims` and `dtype` describe its members. `type_code` is the file format's own
    number for the data type. An integer input of a quantised model has its scale and zero point in
    `quantization`. A map has the `entries` that it is fed with.
    """

    name: str
    dims: tuple[Dim, ...] | None = None
    dtype: str | None = None
    is_tensor: bool = True
    type_code: int = 0
    quantization: tuple[float, int] | None = None
    entries: tuple[tuple[int | str, float | str], ...] = ()

    @classmethod
    def of(cls, name: str, sizes: Iterable[int | None] | None, dtype: str | None = None) -> "Port":
        """Make a port from sizes in which None or a negative number means free."""
        dims = None if sizes is None else tuple("?" if n is None or n < 0 else n for n in sizes)
        return cls(name, dims, dtype)

    def __str__(self) -> str:
        if self.dims is None:
            return f"{self.name} (any shape)"
        sign = "x" if all(isinstance(dim, int) or dim == "?" for dim in self.dims) else " x "
        return f"{self.name} ({sign.join(map(str, self.dims)) or 'scalar'})"

    @property
    def batch_axis(self) -> int | None:
        """The free dimension named "batch", or else the first if its name is not a length's."""
        free = {axis: dim for axis, dim in enumerate(self.dims or ()) if isinstance(dim, str)}
        named = (axis for axis, symbol in free.items() if "batch" in symbol.lower())
        return next(named, 0 if 0 in free and not _NOT_BATCH.search(free[0]) else None)

    def accepts_rank(self, shape: Sequence[int]) -> bool:
        return self.dims is None or len(self.dims) == len(shape)

    def accepts(self, shape: Sequence[int]) -> bool:
        """Whether the shape has this rank and all of the fixed sizes."""
        pairs = zip(self.dims or (), shape, strict=False)
        return self.accepts_rank(shape) and all(d == n for d, n in pairs if isinstance(d, int))

    def suggest_flag(self) -> str:
        """Return an --input flag to paste, with a likely size for each free dimension."""
        dims = ("?",) * 4 if self.dims is None else self.dims
        usual = [1, 3, 224, 224] if len(dims) == 4 else [1] + [128] * len(dims)
        sizes = [dim if isinstance(dim, int) else usual[axis] for axis, dim in enumerate(dims)]
        return join_command(["--input", f"{self.name}={units.shape(sizes)}"])
