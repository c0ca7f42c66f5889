"""Finds the type of each weight in a .bin file, by reading only the tags between them."""

import struct
from collections.abc import Sequence
from math import prod
from pathlib import Path

from layerscope._base.errors import LayerscopeError
from layerscope._readers.builder import Stored
from layerscope._readers.deployed import Extent
from layerscope._readers.ncnn.node import Block, Node
from layerscope._records import Tensor, storage_bytes

_TAGS = {0: "float32", 0x0002C056: "float32", 0x01306B47: "float16", 0x000D4B38: "int8"}
_TAGS[0x01348B83] = "bfloat16"
_PALETTE_BYTES = 1024  # any other tag is followed by 256 floats, and by a byte for each value


def weights_file(path: Path) -> Path | None:
    weights = path.with_suffix(".bin")
    return weights if weights.is_file() and weights != path else None


class WeightReader:
    """Follows the file layer by layer. Where it can't, the .param file's types are used."""

    def __init__(self, model: Path) -> None:
        self._model, self._path = model, weights_file(model)
        self._offset, self._size = 0, self._path.stat().st_size if self._path else 0
        self.assumed = False

    def read_layer(self, node: Node) -> list[Stored]:
        found = [self._read_block(node.layer.name, block) for block in node.blocks]
        if not node.lists_all_blocks:
            self._path = None
        return [stored for stored in found if stored.use != "setting"]

    def _read_block(self, layer: str, block: Block) -> Stored:
        dtype, extent = block.dtype, None
        self.assumed |= block.tagged and not self._path and dtype == "float32"
        if self._path:
            dtype = self._read_tag(self._path) if block.tagged else dtype
            extent = Extent(self._path, self._offset, storage_bytes(prod(block.shape), dtype) or 0)
            self._skip(extent.nbytes + -extent.nbytes % 4)
        tensor = Tensor(f"{layer}.{block.name}", block.shape, dtype)
        if block.name.startswith("running"):
            return Stored(tensor, "buffer", extent)
        if block.name in ("scales", "data"):
            return Stored(tensor, "data" if block.name == "data" else "setting", extent)
        return Stored(tensor, "parameter", extent)

    def _read_tag(self, path: Path) -> str:
        self._skip(4)
        with path.open("rb") as file:
            file.seek(self._offset - 4)
            (tag,) = struct.unpack("<I", file.read(4))
        self._skip(0 if tag in _TAGS else _PALETTE_BYTES)
        return _TAGS.get(tag, "uint8")

    def _skip(self, nbytes: int) -> None:
        self._offset += nbytes
        if self._offset > self._size:
            raise LayerscopeError(
                f"The weights {self._path} are truncated or do not belong to {self._model.name}. "
                "Convert or download both files again."
            )

    def warnings(self) -> Sequence[str]:
        if self._path and self._offset < self._size:
            return [f"{self._path.name} is larger than the weights that the layers name."]
        return []
