"""Pairs the inputs that the user gave with those that a model file declares, for every format."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from layerscope._base import units
from layerscope._base.errors import LayerscopeError
from layerscope._request.inputs import Array, InputSpec, make_array, parse_inputs
from layerscope._request.ports import Dim, Port
from layerscope._request.source import Source

CACHE_INPUT = re.compile(r"past(_key_values|_key|_value)?[._]\d|past$")
_FACTOR = re.compile(r"speed|scale|temperature|penalty", re.IGNORECASE)
_LENGTH = re.compile(r"(^|_)(lengths?|lens)$", re.IGNORECASE)


@dataclass
class Binding:
    """`specs` has each input whose shape is known, and `symbols` the size of each named axis."""

    ports: list[Port]
    specs: dict[str, InputSpec] = field(default_factory=dict)
    symbols: dict[str, int] = field(default_factory=dict)
    batch: int = 1
    notes: list[str] = field(default_factory=list)

    def dims(self, port: Port) -> tuple[Dim, ...]:
        """Return the port's dimensions, with every size that is known so far filled in."""
        if port.name in self.specs:
            return self.specs[port.name].shape
        return tuple(
            self.symbols.get(str(dim), self.batch if axis == port.batch_axis else dim)
            for axis, dim in enumerate(port.dims or ())
        )

    def settle(self, port: Port, spec: InputSpec) -> None:
        self.specs[port.name] = replace(spec, name=port.name, dtype=port.dtype or spec.dtype)
        for dim, size in zip(port.dims or (), spec.shape, strict=False):
            if isinstance(dim, str) and dim != "?":
                self.symbols.setdefault(dim, size)

    def settle_if_sized(self, port: Port, dims: Sequence[Dim]) -> None:
        sizes = tuple(dim for dim in dims if isinstance(dim, int))
        if port.dims is not None and len(sizes) == len(dims):
            self.settle(port, InputSpec(sizes))

    def open_ports(self) -> list[Port]:
        return [port for port in self.ports if port.is_tensor and port.name not in self.specs]


def bind_inputs(ports: Sequence[Port], source: Source, *, resizable: bool = False) -> Binding:
    """Give a shape to as many inputs as possible, and refuse what contradicts the model.

    A `resizable` model may be given other sizes than it declares, but not another rank.
    """
    binding, batch = Binding(list(ports)), source.batch
    for port, spec in _pair_inputs(ports, given_inputs(source)):
        spec = _as_scalar(port, spec)
        if port.dims is None or port.batch_axis is not None:
            spec = _set_batch(spec, port.batch_axis or 0, batch)
        binding.settle(port, _check_input(port, spec, resizable))
    _settle_batch(binding, batch)
    _settle_decoder(binding)
    fixed = [port for port in ports if port.dims is not None and port.batch_axis is None]
    if resizable:
        for name in binding.specs.keys() & {port.name for port in fixed}:
            binding.specs[name] = _set_batch(binding.specs[name], 0, batch)
    elif batch and len(fixed) == len(ports):
        first = next((port for port in ports if port.dims), None)
        if first and first.dims and first.dims[0] != batch:
            raise LayerscopeError(
                f"The model's input {first} has no free batch, so it can't take a batch of "
                f"{batch}. Export the model again with a dynamic batch."
            )
    return binding


def given_inputs(source: Source) -> tuple[InputSpec, ...]:
    """Return the source's `inputs`, `args` and `kwargs` in one form."""

    def as_array(value: object) -> object:
        return value if hasattr(value, "shape") else np.asarray(value)

    named = {name: as_array(value) for name, value in (source.kwargs or {}).items()}
    return parse_inputs([*source.inputs, *map(as_array, source.args or ()), named])


def _pair_inputs(ports: Sequence[Port], specs: Sequence[InputSpec]) -> list[tuple[Port, InputSpec]]:
    """Pair by name first. An unnamed input then goes to the next port that has its rank."""
    left, pairs = {port.name: port for port in ports}, []
    choices = f"Its inputs are: {_join(list(map(str, ports))) or 'none'}."
    for spec in sorted(specs, key=lambda spec: not spec.name):
        if spec.name and spec.name not in left:
            raise LayerscopeError(f"The model has no input named {spec.name}. {choices}")
        if not left:
            raise LayerscopeError(
                f"{len(specs)} inputs were given, but the model takes {len(ports)}. {choices}"
            )
        fitting = (n for n, p in left.items() if not p.is_tensor or p.accepts_rank(spec.shape))
        pairs.append((left.pop(spec.name or next(fitting, next(iter(left)))), spec))
    return pairs


def _join(items: list[str], separator: str = ", ", limit: int = 8) -> str:
    more = [f"and {len(items) - limit} more"] if len(items) > limit else []
    return separator.join(items[:limit] + more)


def _as_scalar(port: Port, spec: InputSpec) -> InputSpec:
    """Read `sr=16000` as a value, if the model declares one number there and so it is no shape."""
    if not port.is_tensor or port.dims not in ((), (1,)) or spec.items or port.accepts(spec.shape):
        return spec
    if spec.data is None and len(spec.shape) == 1 and not spec.dtype:
        value = np.array(spec.shape[0])
    elif spec.data is not None and not spec.shape:
        value = make_array(spec)
    else:
        return spec
    return replace(spec, shape=(1,) * len(port.dims), data=value.reshape((1,) * len(port.dims)))


def _check_input(port: Port, spec: InputSpec, resizable: bool) -> InputSpec:
    if not port.is_tensor:
        member, items = port._replace(is_tensor=True), spec.items or (spec,)
        return InputSpec(items=tuple(_check_input(member, item, resizable) for item in items))
    if spec.items:
        raise LayerscopeError(f"The input {port} is one tensor, not a list. Remove the brackets.")
    if not (port.accepts_rank if resizable else port.accepts)(spec.shape):
        raise LayerscopeError(
            f"The shape {units.shape(spec.shape)} does not fit the model's input {port}. Pass "
            f"{port.suggest_flag()}, or export the model again with the shape that you need."
        )
    if spec.dtype and port.dtype not in (None, spec.dtype) and not _can_convert(spec, port):
        raise LayerscopeError(
            f"The input {port.name} is {port.dtype} in the model, not {spec.dtype}. "
            f"Give it as {port.dtype}, or give the shape alone."
        )
    return spec


def _can_convert(spec: InputSpec, port: Port) -> bool:
    """Values are converted to the model's type, unless that would cut off fractions."""
    if spec.data is None:
        return False
    to_integer = "float" in (spec.dtype or "") and "float" not in (port.dtype or "")
    return not (to_integer and (make_array(spec) % 1).any())


def _set_batch(spec: InputSpec, axis: int, batch: int | None) -> InputSpec:
    if not batch or axis >= len(spec.shape) or spec.shape[axis] == batch:
        return spec
    rows = np.arange(batch) % spec.shape[axis]
    data = None if spec.data is None else make_array(spec).take(rows, axis)
    return replace(spec, shape=(*spec.shape[:axis], batch, *spec.shape[axis + 1 :]), data=data)


def _settle_batch(binding: Binding, batch: int | None) -> None:
    """Give each free batch the size that was asked for, or that of another input, or 1."""
    batched = [(port, axis) for port in binding.ports if (axis := port.batch_axis) is not None]
    given = [s.shape[axis] for p, axis in batched if (s := binding.specs.get(p.name)) and s.shape]
    binding.batch, assumed = batch or next(iter(given), 1), []
    for port in binding.open_ports():
        symbol = None if port.batch_axis is None else str((port.dims or ())[port.batch_axis])
        if symbol and symbol not in binding.symbols:
            assumed.append(port.name)
            binding.symbols.update({} if symbol == "?" else {symbol: binding.batch})
        binding.settle_if_sized(port, binding.dims(port))
    if assumed and not (batch or given):
        binding.notes.append(
            f"The batch of {_join(assumed, limit=3)} is free and was taken as 1. "
            "Set it with --input."
        )


def _settle_decoder(binding: Binding) -> None:
    """Start a key-value cache of free length empty, and size the mask for cache and tokens."""
    caches = [port for port in binding.ports if CACHE_INPUT.match(port.name) and port.dims]
    free = [port for port in caches if isinstance((port.dims or (0, 0))[-2:][0], str)]
    if not free or any("encoder" in port.name for port in caches):
        return
    lengths = [dim for port in free if isinstance(dim := binding.dims(port)[-2:][0], int)]
    past = next(iter(lengths), 0)
    if not lengths:
        binding.notes.append("The key-value cache was taken as empty, as for a prompt.")
    tokens = binding.specs.get("input_ids") or binding.specs.get("inputs_embeds")
    for port in binding.open_ports():
        dims = binding.dims(port)
        if port in free:
            binding.settle_if_sized(port, (*dims[:-2], past, *dims[-1:]))
        elif port.name == "attention_mask" and len(dims) == 2 and tokens and tokens.shape[1:]:
            binding.settle_if_sized(port, (dims[0], past + tokens.shape[1]))
    if switch := binding.specs.get("use_cache_branch"):
        data = np.full(switch.shape, past > 0) if switch.data is None else switch.data
        binding.specs["use_cache_branch"] = replace(switch, data=data)


def require_sizes(binding: Binding) -> None:
    """Refuse a binding that leaves a dimension free, and name the flags that would set it."""
    needed: list[Port] = []
    covered: set[str] = set()
    for port in binding.open_ports():
        symbols = {dim for dim in binding.dims(port) if isinstance(dim, str)}
        if port.dims is None or "?" in symbols or symbols - covered:
            needed.append(port)
        covered |= symbols
    if any(CACHE_INPUT.match(port.name) for port in binding.ports):
        needed = [port for port in needed if port.name == "input_ids"] or needed
    if needed:
        flags = [port._replace(dims=binding.dims(port) or None).suggest_flag() for port in needed]
        raise LayerscopeError(
            f"A dynamic dimension has no value in the input {_join(list(map(str, needed)))}. "
            f"Give the size that you will use, such as: {_join(flags, ' ')}"
        )


def fill_values(binding: Binding, port: Port, spec: InputSpec) -> InputSpec:
    """Give values to an input that must not be random: 1 for a speed, the size for a length."""
    if spec.data is not None or len(spec.shape) > 2:
        return spec
    if "float" in (port.dtype or ""):
        return replace(spec, data=np.ones(spec.shape)) if _FACTOR.search(port.name) else spec
    first = binding.ports[0]
    lengths = [
        size
        for axis, (dim, size) in enumerate(zip(first.dims or (), binding.dims(first), strict=False))
        if isinstance(dim, str) and axis != first.batch_axis
    ]
    if _LENGTH.search(port.name) and len(lengths) == 1 and not re.search("past|max|min", port.name):
        return replace(spec, data=np.full(spec.shape, lengths[0]))
    return spec


def make_feeds(binding: Binding) -> dict[str, Array]:
    """Make an array of the model's own type for each input. All of them must be tensors."""
    require_sizes(binding)
    feeds = {}
    for seed, port in enumerate(binding.ports):
        array = make_array(fill_values(binding, port, binding.specs[port.name]), seed=seed)
        feeds[port.name] = array.astype(port.dtype) if port.dtype in np.sctypeDict else array
    return feeds


def make_file_feeds(source: Source, ports: Sequence[Port] | None) -> dict[str, Array]:
    """Make the feeds of a runtime's own file. `ports` is None if the file can't be read here."""
    given = parse_inputs([source.inputs, source.args or (), source.kwargs or {}])
    specs = tuple(item for spec in given for item in spec.items or [spec])
    if ports is None:
        ports = [Port(spec.name or f"input_{index}") for index, spec in enumerate(specs)]
    return make_feeds(bind_inputs(ports, Source(None, specs, batch=source.batch), resizable=True))
