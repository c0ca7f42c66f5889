"""`--outputs` and `--dynamic`, which change a model before `export` or `optimize` takes it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from math import ceil
from pathlib import Path
from typing import NamedTuple

from layerscope import _readers, _runtimes
from layerscope._base import units
from layerscope._base.errors import LayerscopeError
from layerscope._base.files import scratch_folder
from layerscope._convert.cutting import cut_model
from layerscope._convert.to_onnx import as_onnx
from layerscope._measure.output_checks import check_outputs, open_reference
from layerscope._onnx.dtypes import Dim, declared_dims
from layerscope._onnx.file import read_structure
from layerscope._readers.formats import TORCH_FORMATS
from layerscope._records import Check, ReportData
from layerscope._request import Feeds, Loaded, Outputs, Target
from layerscope._request.target import parse_list
from layerscope._sessions.job import Runtime


class AdaptedModel(NamedTuple):
    """The model to work on, and what the report must say about how it was made."""

    loaded: Loaded
    notes: tuple[str, ...] = ()
    checks: tuple[Check, ...] = ()
    warnings: tuple[str, ...] = ()

    def add_to(self, report: ReportData, failures: Sequence[str] = ()) -> ReportData:
        """`failures` say why the model was not exported with its cache."""
        warnings = (
            *(f"{why} A single pass was exported instead." for why in failures),
            *self.warnings,
        )
        return replace(
            report,
            checks=(*self.checks, *report.checks),
            notes=tuple(dict.fromkeys((*self.notes, *report.notes))),
            warnings=tuple(dict.fromkeys((*warnings, *report.warnings))),
        )


@contextmanager
def adapt_model(
    loaded: Loaded, runtime: str, outputs: str | Sequence[str] | None, dynamic: bool
) -> Iterator[AdaptedModel]:
    """Apply both flags, for a result that `runtime` reads. With either, the model becomes ONNX."""
    names, writer = parse_list(outputs), _runtimes.RUNTIMES[runtime]
    _check_flags(loaded, writer, names, dynamic)
    notes = () if dynamic else _fixed_size_notes(loaded, writer)
    if not (names or dynamic):
        yield AdaptedModel(loaded, notes)
        return
    with scratch_folder() as folder:
        model = as_onnx(loaded, folder, dynamic=dynamic)
        checks, warnings = ((), ()) if model is loaded else _check_export(loaded, model, folder)
        if dynamic:
            notes = (_describe_free_sizes(model),)
        if names:
            model = cut_model(model, names, folder)
            assert model.path
            kept = ", ".join(port.name for port in read_structure(model.path).graph.output)
            notes += (f"As --outputs asks, the model gives only these outputs: {kept}.",)
        yield AdaptedModel(model, (*loaded.notes, *notes), checks, warnings)


def _check_flags(loaded: Loaded, writer: Runtime, names: Sequence[str], dynamic: bool) -> None:
    if names and "onnx" not in writer.formats:
        able = [name for name, other in _runtimes.RUNTIMES.items() if "onnx" in other.formats]
        raise LayerscopeError(
            f"--outputs cuts an ONNX graph, which {writer.name} can't take. Use --runtime "
            f"{' or '.join(able)}, or make the model's forward return only what you need."
        )
    if dynamic and "onnx" not in writer.native_formats:
        raise LayerscopeError(
            f"--dynamic is for ONNX files, and a model for {writer.name} is converted at one "
            "size. Use --runtime onnxruntime, or leave the flag out."
        )
    if dynamic and loaded.format == "onnx" and not _free_axes(loaded):
        raise LayerscopeError(
            f"{loaded.name} has fixed sizes, and --dynamic can't free them, as other parts of the "
            "file may depend on them. Give the PyTorch model, or leave the flag out."
        )


def _fixed_size_notes(loaded: Loaded, writer: Runtime) -> tuple[str, ...]:
    if loaded.format not in TORCH_FORMATS:
        return ()
    sizes = _describe_sizes(_readers.feeds(loaded))
    if "onnx" not in writer.native_formats:
        return (
            f"The model was converted for fixed input sizes ({sizes}), and may take no others.",
        )
    return (
        f"The input sizes are fixed ({sizes}). --dynamic leaves the batch and the image or "
        "sequence size free.",
    )


def _describe_sizes(feeds: Feeds) -> str:
    return ", ".join(f"{name}={units.shape(array.shape)}" for name, array in feeds.items())


def _input_dims(model: Loaded) -> dict[str, tuple[Dim, ...]]:
    assert model.path
    graph = read_structure(model.path).graph
    weights = {tensor.name for tensor in graph.initializer}
    ports = (port for port in graph.input if port.name not in weights)
    return {port.name: declared_dims(port.type.tensor_type) or () for port in ports}


def _free_axes(model: Loaded) -> list[tuple[str, int]]:
    sizes = _input_dims(model).items()
    return [
        (name, axis) for name, dims in sizes for axis, d in enumerate(dims) if isinstance(d, str)
    ]


def _describe_free_sizes(model: Loaded) -> str:
    inputs = ", ".join(
        f"{n} is {' x '.join(map(str, dims))}" for n, dims in _input_dims(model).items()
    )
    if _free_axes(model):
        return f"The named input sizes are free, and the numbers are fixed: {inputs}."
    return f"The model's own code fixes all its input sizes, so --dynamic frees none: {inputs}."


def _check_export(
    module: Loaded, export: Loaded, folder: Path
) -> tuple[tuple[Check, ...], tuple[str, ...]]:
    """Compare an export with its module: on the given input, and at other free sizes."""
    precision = _runtimes.prepare(export, Target(""), folder).precision
    feeds, free, taken = _readers.feeds(module), _free_axes(export), _input_dims(export)
    checks: list[Check] = []
    warnings: list[str] = []
    with open_reference(module, folder) as original, open_reference(export, folder) as exported:
        cases: list[tuple[Feeds, Outputs]] = [(feeds, original.infer())]
        for factor in (2, 0.5) if free else ():  # the module may have a longest sequence
            with suppress(LayerscopeError):
                other = _resize(feeds, free, factor)
                cases.append((other, original.infer(other)))
                break
        if free and len(cases) == 1:
            warnings.append(
                f"{module.name} fails on the other sizes that were tried, so "
                "none of them was checked."
            )
        for case, expected in cases:
            subject = f"{module.name} as exported, at {_describe_sizes(case)}"
            try:
                actual = exported.infer({name: case[name] for name in taken})
            except LayerscopeError as error:
                checks.append(Check("outputs", subject, False, f"it does not run: {error}"))
                continue
            found, doubts = check_outputs(subject, module, expected, actual, precision, folder)
            checks += found
            warnings += doubts
    return tuple(checks), tuple(warnings)


def _resize(feeds: Feeds, axes: Sequence[tuple[str, int]], factor: float) -> Feeds:
    """Double a free batch, and scale the other free sizes. Repeated values keep tokens valid."""
    resized = dict(feeds)
    for name, axis in axes:
        size = ceil(resized[name].shape[axis] * (factor if axis else 2))
        resized[name] = resized[name].take(range(size), axis, mode="wrap")
    return resized
