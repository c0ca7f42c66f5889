"""What a model needs of a sample: which inputs, of what size, and where the batch is."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from layerscope._base import units
from layerscope._base.errors import LayerscopeError
from layerscope._base.files import PathLike
from layerscope._request.binding import Binding, bind_inputs, fill_values
from layerscope._request.dataset import Feeds
from layerscope._request.inputs import Array, InputSpec, make_array, parse_inputs
from layerscope._request.ports import Dim, Port
from layerscope._request.source import Source


class Presets(NamedTuple):
    """What a model brings with it. A `processor` makes its inputs from an image or a sound."""

    preprocess: str | None = None
    tokenizer: PathLike | None = None
    class_names: Sequence[str] = ()
    processor: Callable[[], Any] | None = None


@dataclass(frozen=True)
class InputLayout:
    """`binding` has the declared inputs, with the sizes and values that the user gave.

    A model built from code declares nothing. Its ports are those of its call, with free sizes, and
    `parameters` are the names that its forward accepts.
    """

    binding: Binding
    parameters: Sequence[str] = ()
    presets: Presets = field(default_factory=Presets)
    fills_others: bool = True

    @classmethod
    def of_call(
        cls,
        tensors: Mapping[str, object],
        source: Source,
        required: Sequence[str] = (),
    ) -> "InputLayout":
        """Describe a model by one call of it. `required` inputs may be missing from that call."""
        typed = [item for spec in source.inputs for item in spec.items or (spec,)]
        names = iter([name for name in tensors if name not in {spec.name for spec in typed}])
        valued = {name for s in typed if (name := s.name or next(names, "")) and s.data is not None}
        valued |= {
            *(source.kwargs or ()),
            *(source.sample or ()),
            *(tensors if source.args else ()),
        }
        binding = Binding([], batch=source.batch or 1)
        for spec in parse_inputs(tensors):
            name, dtype = str(spec.name), "float32" if spec.dtype == "bfloat16" else spec.dtype
            binding.ports.append(Port(name, (*spec.shape[:1], *"?" * len(spec.shape[1:])), dtype))
            binding.specs[name] = spec if name in valued else InputSpec(spec.shape, name, dtype)
        binding.ports += map(Port, required)
        return cls(binding)

    def select(self, name: str | None, without: Collection[str]) -> "InputLayout":
        """Keep the named input, or those that are left, as for a file given with --input."""

        def keeps(other: str) -> bool:
            return other == name if name else other not in without

        binding = replace(self.binding, ports=[p for p in self.binding.ports if keeps(p.name)])
        parameters = [name] if name else list(filter(keeps, self.parameters))
        return replace(self, binding=binding, parameters=parameters, fills_others=False)

    @cached_property
    def ports(self) -> dict[str, Port]:
        return {port.name: port for port in self.binding.ports}

    @cached_property
    def open_ports(self) -> list[Port]:
        """The inputs whose values were not given with --input, or else all of them."""
        ports, specs = self.binding.ports, self.binding.specs
        return [p for p in ports if p.name not in specs or specs[p.name].data is None] or ports

    def dims(self, port: Port) -> tuple[Dim, ...]:
        return self.binding.dims(port) if port.name in self.ports else port.dims or ()

    @cached_property
    def batch_axes(self) -> dict[str, int]:
        """Where each input has the batch. A fixed batch is the first size of the first input."""
        ports = self.binding.ports
        first = next((dims for port in ports if (dims := self.dims(port))), ())
        has_batch = len(first) > 1 and (len(first), first[0]) != (3, 3)  # not one 3xHxW image
        axes = {}
        for port in ports:
            if port.batch_axis is not None:
                axes[port.name] = port.batch_axis
            elif (port.dims is None and port.name not in self.binding.specs) or (
                has_batch and isinstance(first[0], int) and self.dims(port)[:1] == first[:1]
            ):
                axes[port.name] = 0
        return axes

    @cached_property
    def batch(self) -> int:
        dims = {name: self.dims(port) for name, port in self.ports.items()}
        sizes = (dims[name][axis] for name, axis in self.batch_axes.items() if dims[name])
        return next((size for size in sizes if isinstance(size, int)), self.binding.batch)

    def find_port(self, what: str, fits: Callable[[tuple[Dim, ...]], bool]) -> Port:
        """Return the first input that can take this kind of data, such as "images"."""
        if not self.ports:
            return Port(next(iter(self.parameters), "input_0"))
        for port in self.open_ports:
            if fits(self.dims(port)) or not (port.dims is not None or self.dims(port)):
                return port
        listed = ", ".join(map(str, self.binding.ports))
        raise LayerscopeError(
            f"The data holds {what}, which no input of the model can take. Its inputs are: "
            f"{listed}. Prepare the arrays yourself, and give them in an .npz file."
        )

    def complete(self, arrays: Mapping[str, Array], origin: str) -> Feeds:
        """Check a sample against the model, and add the inputs that the data does not hold."""
        feeds = {name: self._check(name, array, origin) for name, array in arrays.items()}
        missing = [port for port in self.binding.ports if port.name not in feeds]
        if missing and self.fills_others:
            feeds |= self._fill(missing, feeds)
        order = [name for name in (*self.ports, *self.parameters) if name in feeds]
        return {name: feeds[name] for name in (*order, *feeds)}

    def _single(self, port: Port) -> Port:
        """The port as it is for a batch of one sample."""
        axis = self.batch_axes.get(port.name)
        if axis is None or port.dims is None:
            return port
        return port._replace(dims=(*port.dims[:axis], 1, *port.dims[axis + 1 :]))

    def _check(self, name: str, array: Array, origin: str) -> Array:
        port = self._single(self.ports.get(name, Port(name)))
        if not port.accepts(array.shape):
            raise LayerscopeError(
                f"The sample {origin} is {units.shape(array.shape)}, which does not fit the "
                f"model's input {port}. Save the data in that shape, with the samples along the "
                "first axis."
            )
        if array.dtype.kind in "OUS":
            if port.dtype == "string":
                return array.astype(object)
            raise LayerscopeError(f"{name} in {origin} holds text or objects. Give it as numbers.")
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise LayerscopeError(f"{name} in {origin} holds NaN or infinity. Remove that sample.")
        dtype = np.dtype(port.dtype) if port.dtype in np.sctypeDict else array.dtype
        converted = np.asarray(array, dtype, order="C")
        if dtype.kind in "iub" and dtype != array.dtype and (converted != array).any():
            raise LayerscopeError(
                f"{name} in {origin} is {array.dtype}, with values that the model's {dtype} input "
                f"can't hold. Save it as {dtype}."
            )
        return converted

    def _fill(self, missing: Sequence[Port], feeds: Feeds) -> dict[str, Array]:
        """Use the values from --input. Other inputs get the sizes that follow from the sample."""
        known = [InputSpec(a.shape, name) for name, a in feeds.items() if name in self.ports]
        ports = [self._single(port) for port in self.binding.ports]
        binding = bind_inputs(ports, Source(None, tuple(known)), resizable=True)
        filled = {}
        for port in missing:
            given, axis = self.binding.specs.get(port.name), self.batch_axes.get(port.name)
            if given and given.data is not None:
                array = make_array(given) if axis is None else make_array(given).take([0], axis)
            elif spec := binding.specs.get(port.name, given):
                if axis is not None:
                    spec = InputSpec((*spec.shape[:axis], 1, *spec.shape[axis + 1 :]), port.name)
                array = _neutral_values(port, fill_values(binding, port, spec), feeds)
            else:
                raise LayerscopeError(
                    f"The data has nothing for the model's input {port}. Give its values with "
                    f"--input {port.name}=FILE.npy, or its shape to fill it with zeros."
                )
            filled[port.name] = array.astype(port.dtype if port.dtype in np.sctypeDict else "f")
        return filled


def _neutral_values(port: Port, spec: InputSpec, feeds: Feeds) -> Array:
    """Return values that leave the answer alone, such as an empty state or a full mask."""
    if spec.data is not None:
        return make_array(spec)
    if port.name == "position_ids":
        return np.broadcast_to(np.arange(spec.shape[-1]), spec.shape)
    image = next((array for array in feeds.values() if array.ndim == 4), None)
    if port.name in ("im_shape", "im_size") and image is not None:
        return np.array([image.shape[2:]])
    if "mask" in port.name.lower():
        return np.ones(spec.shape)
    if not spec.shape or (spec.shape == (1,) and "float" not in (port.dtype or "")):
        raise LayerscopeError(
            f"The data has no value for the model's input {port.name}. Give it, such as: "
            f"--input {port.name}=16000"
        )
    return np.zeros(spec.shape)
