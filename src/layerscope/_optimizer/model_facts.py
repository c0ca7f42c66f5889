"""Reads what a candidate must keep of the original's structure, and finds what it has lost."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import onnx
import onnx_ir as ir

from layerscope._analysis.outputs.comparison import REWRITE_TOLERANCES
from layerscope._base import units as units
from layerscope._base.errors import describe
from layerscope._onnx import branches, cleanup, editing, interface, storage, structure
from layerscope._onnx.file import onnx_bytes, read_structure

_MAX_GROWTH_BYTES, _MAX_GROWTH_SHARE = 64_000, 0.05


class ModelFacts(NamedTuple):
    """What a candidate must keep, apart from the values of its outputs."""

    signature: Mapping[str, object]
    checker_error: str | None
    file_bytes: int
    foreign_operators: set[str]
    draws: Counter[tuple[str, float | None]]
    epsilons: Counter[str]
    written_epsilons: Counter[str]  # before constants are folded and equal nodes merged
    precision: str
    switches: list[str]


def load_normalized(path: Path) -> ir.Model:
    model = storage.load(path)
    cleanup.normalize(model)
    return model


def read_facts(
    path: Path, model: ir.Model, original: ModelFacts | None = None, lossy: bool = False
) -> ModelFacts:
    """Read the facts of `model`, which is the normalised file at `path`, without changing it.

    Random nodes and epsilons are counted in a tidied copy. Tidying is slow, so it is skipped for a
    candidate that visibly has all those of the `original`.
    """
    checker_error = None
    try:
        onnx.checker.check_model(path)
    except Exception as error:
        checker_error = describe(error, 200)
    counted, written = model, structure.epsilons(model)
    if not (
        original
        and structure.random_draws(model) == original.draws
        and (lossy or written >= original.epsilons | original.written_epsilons)
    ):
        cleanup.tidy(counted := load_normalized(path))
    values = (value for node in counted.graph for value in node.outputs)
    dtypes = {dtype.numpy().name for dtype in set(map(editing.dtype, values)) if dtype}
    return ModelFacts(
        interface.signature(read_structure(path)),
        checker_error,
        onnx_bytes(path),
        structure.foreign_operators(model),
        structure.random_draws(counted),
        structure.epsilons(counted),
        written,
        max(dtypes & {*REWRITE_TOLERANCES}, key=REWRITE_TOLERANCES.__getitem__, default="float32"),
        branches.names(model),
    )


def structural_faults(
    before: ModelFacts, after: ModelFacts, runtime_ops: bool, lossy: bool
) -> Iterator[str]:
    """Give each reason to refuse a candidate that needs no run."""
    for part, value in before.signature.items():
        if after.signature[part] != value:
            yield f"it changes the {part}"
    if not runtime_ops:
        if added := after.foreign_operators - before.foreign_operators:
            yield f"it uses {min(added)}, which needs --runtime-ops"
        if after.checker_error and not before.checker_error:
            yield f"it is not valid ONNX ({after.checker_error})"
    if after.draws != before.draws:
        yield "it merges, freezes or seeds a random operator"
    if lossy:
        return
    if lost := before.epsilons - after.epsilons:
        yield f"it drops an epsilon of {min(lost)}"
    growth = after.file_bytes - before.file_bytes
    if growth > max(_MAX_GROWTH_BYTES, _MAX_GROWTH_SHARE * before.file_bytes):
        yield f"it grows from {units.size(before.file_bytes)} to {units.size(after.file_bytes)}"
