"""`--size`: gives a model's inputs another image size or sequence length."""

from collections.abc import Sequence
from dataclasses import replace

from layerscope._base.errors import LayerscopeError
from layerscope._readers import dispatch
from layerscope._request import InputSpec, Source
from layerscope._request.ports import Dim, Port

_CHANNELS = (1, 3, 4)


def set_size(source: Source, size: int) -> Source:
    """Return the source with input shapes of that size: as given, as declared, or the usual."""
    if source.args is not None or any(s.file or s.data is not None for s in source.inputs):
        raise LayerscopeError(
            "--size changes the shapes of the inputs, so it can't be used with input values. Give "
            "--input as a shape, and the values with --data."
        )
    specs = source.inputs
    if not specs:
        loaded = dispatch.load(replace(source, batch=None), run=False)
        ports = dispatch.declared_ports(loaded) or []
        if free := [spec for port in ports if (spec := _fill_free_axes(port, size))]:
            return replace(source, inputs=tuple(free), size=size)
        feeds = dispatch.feeds(loaded)
        specs = tuple(
            InputSpec(array.shape, name if len(feeds) > 1 else None, array.dtype.name)
            for name, array in feeds.items()
        )
        if loaded.args and isinstance(loaded.args[0], list):
            specs = (InputSpec(items=tuple(replace(spec, name=None) for spec in specs)),)
    return replace(source, inputs=_resize_inputs(specs, size), size=size)


def _fill_free_axes(port: Port, size: int) -> InputSpec | None:
    """Size the free axes of a declared input. A cache's length follows from the others'."""
    dims = port.dims or ()
    axes = _image_axes(dims) or range(len(dims))
    free = [axis for axis in axes if isinstance(dims[axis], str) and axis != port.batch_axis]
    if not free or not port.is_tensor or "past" in port.name:
        return None
    usual = (size if a in free else 1 if a == port.batch_axis else 3 for a in range(len(dims)))
    shape = tuple(d if isinstance(d, int) else n for d, n in zip(dims, usual, strict=True))
    return InputSpec(shape, port.name)


def _image_axes(dims: Sequence[Dim]) -> tuple[int, ...]:
    if len(dims) != 4:
        return ()
    return (1, 2) if dims[3] in _CHANNELS and dims[1] not in _CHANNELS else (2, 3)


def _resize_inputs(specs: Sequence[InputSpec], size: int) -> tuple[InputSpec, ...]:
    """Resize the first input, and those that have the same image size or length."""

    def find_axes(spec: InputSpec) -> tuple[int, ...]:
        if len(spec.shape) == 3 and spec.shape[1] <= 2:  # the channels of a signal come first
            return (2,)
        return _image_axes(spec.shape) or ((1,) if len(spec.shape) in (2, 3) else ())

    def extent(spec: InputSpec) -> list[int]:
        return [spec.shape[axis] for axis in find_axes(spec)]

    def resize(spec: InputSpec) -> InputSpec:
        if spec.items:  # a detector's list of images
            images = (replace(item, shape=(*item.shape[:-2], size, size)) for item in spec.items)
            return replace(spec, items=tuple(images))
        axes = find_axes(spec) if extent(spec) == extent(specs[0]) else ()
        return replace(
            spec, shape=tuple(size if a in axes else n for a, n in enumerate(spec.shape))
        )

    if not specs or not (specs[0].items or find_axes(specs[0])):
        raise LayerscopeError(
            "--size needs a first input that is an image or a sequence. Run bench once for each "
            "--input instead."
        )
    return tuple(map(resize, specs))
