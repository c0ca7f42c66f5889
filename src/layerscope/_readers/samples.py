"""Loads a model together with real data: `--data`, `--calibration` or `-i photo.jpg`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from layerscope._base import progress
from layerscope._base.errors import LayerscopeError
from layerscope._readers import dispatch, factory
from layerscope._readers.formats import FORMATS
from layerscope._request import Array, Dataset, Feeds, InputSpec, Loaded, Port, Source, parse_inputs
from layerscope._request.data.options import Data, DataOptions

if TYPE_CHECKING:
    from layerscope._request.data.layout import InputLayout


def load(source: Source, *, run: bool) -> Loaded:
    """Open or build the model. Unless it is to be `run`, its weights may be left without values."""
    files = [spec for spec in source.inputs if spec.file]
    if not files:
        return dispatch.load(source, run=run)
    shapes = tuple(spec for spec in source.inputs if not spec.file)
    loaded = dispatch.load(replace(source, inputs=shapes, sample={}), run=run)
    return _use_files(loaded, files, run)


def load_with_data(source: Source, options: DataOptions | None) -> tuple[Loaded, Dataset | None]:
    """Load a model and its data. The first sample is its input, unless --input says otherwise."""
    loaded = load_for_data(source, options)
    return attach_data(loaded, options.data) if options else (loaded, None)


def load_for_data(source: Source, options: DataOptions | None) -> Loaded:
    """Load a model to be run. If there is data, its inputs may wait for `attach_data`."""
    return load(replace(source, sample={}) if options else source, run=True)


def attach_data(loaded: Loaded, data: Data | Dataset) -> tuple[Loaded, Dataset]:
    """Open data for a model, and put its first sample in place of a generated input."""
    layout = _describe_inputs(loaded)
    dataset = _open(data, loaded, layout)
    sample, specs = _first_call(dataset), layout.binding.specs
    given = {name: spec.data for name, spec in specs.items() if spec.data is not None}
    is_sized = bool(loaded.source.inputs) or loaded.source.args is not None
    resized = any(array.shape != specs[n].shape for n, array in sample.items() if n in specs)
    if sample.keys() <= specs.keys() and (sample.keys() <= given.keys() or (is_sized and resized)):
        return loaded, dataset
    if sample.keys() <= specs.keys():
        sample = {name: given.get(name, array) for name, array in sample.items()}
    return _use_sample(loaded, sample, run=True), dataset


def open_dataset(loaded: Loaded, data: Data | Dataset) -> Dataset:
    """Open any form of data for a model, and leave the model's own input as it is."""
    return _open(data, loaded, _describe_inputs(loaded))


def _open(data: Data | Dataset, loaded: Loaded, layout: "InputLayout") -> Dataset:
    from layerscope._request.data.opening import open_data

    if isinstance(data, Dataset):
        return data
    name = os.fspath(data) if isinstance(data, str | os.PathLike) else "the data"
    progress.step(f"Reading {name}")
    if isinstance(data, str | os.PathLike) and ".py:" in name and not os.path.exists(name):
        dataset = open_data(factory.load_object(name, "data"), name, layout, loaded.source)
        return replace(dataset, files=[name.rpartition(":")[0]])
    return open_data(data, name, layout, loaded.source)


def _first_call(dataset: Dataset) -> Feeds:
    """Return the first sample, repeated to the model's batch, as it is only to be timed."""
    first, axes = next(iter(dataset)).feeds, dataset.batch_axes
    return {n: a.repeat(dataset.batch, axes[n]) if n in axes else a for n, a in first.items()}


def _use_files(loaded: Loaded, files: Sequence[InputSpec], run: bool) -> Loaded:
    """Give the first sample of each file to the input that it names, or to the next that fits."""
    sample: dict[str, Array] = {}
    notes: list[str] = []
    layout = _describe_inputs(loaded)
    for spec in sorted(files, key=lambda spec: not spec.name):
        assert spec.file
        dataset = _open(spec.file, loaded, layout.select(spec.name, without=sample))
        sample |= _first_call(dataset)
        notes += dataset.notes
    return _add_notes(_use_sample(loaded, sample, run, layout.binding.specs), notes)


def _add_notes(loaded: Loaded, notes: Sequence[str]) -> Loaded:
    return replace(loaded, notes=tuple(dict.fromkeys((*loaded.notes, *notes))))


def _use_sample(
    loaded: Loaded, sample: Feeds, run: bool, others: Mapping[str, InputSpec] | None = None
) -> Loaded:
    if _is_pytorch(loaded):
        from layerscope._readers.pytorch.samples import use_sample

        return use_sample(loaded, sample)
    has_names = dispatch.declared_ports(loaded) is not None
    specs = {**(others or {}), **{str(spec.name): spec for spec in parse_inputs(sample)}}
    inputs = tuple(spec if has_names else replace(spec, name=None) for spec in specs.values())
    source = replace(loaded.source, inputs=inputs, args=None, kwargs=None, sample=None)
    return replace(dispatch.load(source, run=run), name=loaded.name)


def _is_pytorch(loaded: Loaded) -> bool:
    return FORMATS[loaded.format].reader == "pytorch" and loaded.module is not None


def _describe_inputs(loaded: Loaded) -> "InputLayout":
    from layerscope._request.binding import bind_inputs, make_file_feeds
    from layerscope._request.data.layout import InputLayout

    source = loaded.source
    if _is_pytorch(loaded):
        from layerscope._readers.pytorch.samples import describe_inputs

        return describe_inputs(loaded)
    if (ports := dispatch.declared_ports(loaded)) is None:
        has_call = loaded.module is not None
        feeds = dispatch.feeds(loaded) if has_call else make_file_feeds(source, None)
        return InputLayout.of_call(feeds, source)
    if sequence := next((port for port in ports if not port.is_tensor), None):
        raise LayerscopeError(
            f"The model's input {sequence.name} is a sequence, and samples can only fill tensors. "
            "Export the model with tensors as its inputs."
        )
    binding = bind_inputs(ports, source, resizable=loaded.format != "onnx")
    binding.ports = [_as_given(port, binding.specs.get(port.name)) for port in ports]
    if loaded.format != "onnx":
        return InputLayout(binding)
    from layerscope._readers.onnx import read_class_names
    from layerscope._readers.onnx.presets import find_presets

    assert loaded.path
    presets = find_presets(loaded.path)._replace(class_names=read_class_names(loaded))
    return InputLayout(binding, presets=presets)


def _as_given(port: Port, spec: InputSpec | None) -> Port:
    """Some runtimes resize a model, and the samples must then have the new size."""
    return port if spec is None or port.accepts(spec.shape) else port._replace(dims=spec.shape)
