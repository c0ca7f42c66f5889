"""Makes the inputs that candidates are checked on: other values, other sizes and the user's own."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
import onnx

from layerscope._base import units as units
from layerscope._measure.random_tokens import SEGMENTS, draw_tokens
from layerscope._readers.onnx import ports
from layerscope._readers.onnx.arrays import make_feeds
from layerscope._request import Array, Feeds, InputSpec, Source

Origin = Literal["user", "tokens", "random"]
"""Where a probe's values come from. The earlier ones are closer to real use."""

# For a free dimension of an image and of anything else; the first that the model accepts is used.
USUAL_SIZES = ((224, 128), (256, 16000), (640, 32), (32, 1))
_MAX_USER_SAMPLES = 4


class Probe(NamedTuple):
    """One input to check on. The first of `choices` that the original accepts is used."""

    title: str
    choices: list[Feeds]
    origin: Origin = "random"
    resized: bool = False


def fill_free_sizes(
    graph: onnx.GraphProto, source: Source, usual: tuple[int, int]
) -> tuple[Source, str]:
    """Give a usual size to each free dimension. Also return the chosen shapes as text."""
    picked: list[str] = []
    while True:
        binding = ports.bind(graph, source)
        free = [port for port in binding.open_ports() if port.dims is not None]
        if not free:
            return source, ", ".join(picked)
        port = next((port for port in free if port.name == "input_ids"), free[0])
        dims = binding.dims(port)
        image = len(dims) == 4
        sizes = [1, 3, usual[0], usual[0]] if image else [usual[1]] * len(dims)
        if image and dims[3] in (1, 3) and isinstance(dims[1], str):  # channels last
            sizes[1] = usual[0]
        shape = tuple(d if isinstance(d, int) else s for d, s in zip(dims, sizes, strict=True))
        # Unnamed specs go to the inputs that are left, so those that were given get their names.
        given = (*binding.specs.values(), InputSpec(shape, port.name))
        source = Source(source.model, tuple(replace(spec, dtype=None) for spec in given))
        picked.append(f"{port.name}={units.shape(shape)}")


def make_probes(
    graph: onnx.GraphProto, source: Source, samples: Sequence[Feeds] = ()
) -> list[Probe]:
    """Return all probes. The first is the input that is timed."""
    binding = ports.bind(graph, source)
    feeds = make_feeds(binding)
    own = {name for name, spec in binding.specs.items() if spec.data is not None}
    found = [Probe("your input", [feeds], "user") if own else Probe("random input", [feeds])]
    found += [
        Probe("your samples", [dict(sample)], "user") for sample in samples[:_MAX_USER_SAMPLES]
    ]
    if choices := list(draw_tokens(feeds, own)):
        found.append(Probe("random tokens", choices, "tokens"))
    for seed in (1, 2):
        choices = [_random_feeds(feeds, own, seed, wide) for wide in (True, False)]
        found.append(Probe("other random input", choices))
    for changes in _RESIZES:
        resized = [_resize_feeds(graph, binding, own, *change) for change in changes]
        if choices := [other for other in resized if _shapes(other) != _shapes(feeds)]:
            found.append(Probe("input of another size", choices, resized=True))
    return found


def free_axes(graph: onnx.GraphProto) -> dict[str, list[int]]:
    """Return the free axes of each input that has any."""
    return {
        port.name: axes
        for port in ports.declared_ports(graph)
        if (axes := [axis for axis, dim in enumerate(port.dims or ()) if isinstance(dim, str)])
    }


def describe_shapes(feeds: Feeds) -> str:
    tensors = ((name, array) for name, array in feeds.items() if hasattr(array, "shape"))
    return ", ".join(f"{name}={units.shape(array.shape)}" for name, array in tensors)


def _shapes(feeds: Feeds) -> list[object]:
    return [getattr(array, "shape", None) for array in feeds.values()]


def _random_feeds(feeds: Feeds, own: set[str], seed: int, wide: bool) -> Feeds:
    """Draw other values. The user's integers stay, as they may be a sample rate or a length.

    A decoder's cache stays too: with keys far from real ones, its layers magnify any rounding.
    """
    random = np.random.default_rng(1000 + seed)
    drawn = dict(feeds)
    for name, array in feeds.items():
        if ports.CACHE_INPUT.match(name):
            continue
        if isinstance(array, np.ndarray) and (name not in own or array.dtype.kind == "f"):
            drawn[name] = np.asarray(_random_array(name, array, random, seed, wide)).astype(
                array.dtype
            )
    return drawn


def _random_array(
    name: str, like: Array, random: np.random.Generator, seed: int, wide: bool
) -> Array:
    if "mask" in name.lower() and like.ndim:  # all ones would hide a mask that was dropped
        kept = np.arange(like.shape[-1]) <= like.shape[-1] * seed // 3
        return np.broadcast_to(kept, like.shape)
    if like.dtype.kind == "f":
        return random.random(like.shape) if seed == 1 else 4 * random.standard_normal(like.shape)
    if like.dtype.kind == "b":
        return random.random(like.shape) < 0.5 if like.size > 1 else like ^ (wide and seed == 2)
    if like.dtype.kind not in "iu" or "length" in name.lower():
        return like
    few = not wide or SEGMENTS.search(name)
    return random.integers(0, 256 if like.itemsize == 1 else 2 if few else 50, like.shape)


Resize = Callable[[int, int], int]
"""A free dimension's new size, from its size and how many other symbols came before it."""

# fmt: off
_RESIZES: Sequence[Sequence[tuple[int, Resize]]] = (
    [(2, lambda size, _: size // 64 * 32 or size), (2, lambda size, _: size)],
    [(0, lambda size, nth: size + 5 + 2 * nth), (0, lambda size, nth: size + 32 * (nth + 1)),
     (0, lambda size, _: size + 64), (0, lambda size, _: 2 * size)],
    [(1, lambda size, _: min(size, 1)), (1, lambda size, _: size - size // 2)],
)
# fmt: on
"""For each probe, the choices: what to add to the batch, and how to change other sizes."""


def _resize_feeds(
    graph: onnx.GraphProto, binding: ports.Binding, own: set[str], more: int, resize: Resize
) -> Feeds:
    declared = [port for port in ports.declared_ports(graph) if not port.entries]
    cached = any(ports.CACHE_INPUT.match(port.name) for port in declared)
    symbols: dict[tuple[str, int], int] = {}
    specs = []
    for port in declared:
        spec = replace(binding.specs[port.name], dtype=None)
        shape, batch = list(spec.shape), port.batch_axis
        for axis, dim in enumerate(port.dims or () if port.is_tensor else ()):
            if axis == batch:
                shape[axis] += more
            elif isinstance(dim, str):
                # One name on two axes does not make a runtime require equal sizes.
                key = (dim, axis if dim == "?" else (port.dims or ())[:axis].count(dim))
                size = resize(shape[axis], symbols.setdefault(key, len(symbols)))
                # An image of a pixel or two leaves empty tensors, on which runtimes misbehave.
                shape[axis] = max(size, min(shape[axis], 32)) if len(shape) > 3 else size
        if tuple(shape) != spec.shape:
            data = _resize_data(spec, shape) if port.name in own else None
            spec = replace(spec, shape=tuple(shape), data=data)
        specs.append(replace(spec, name=port.name))
    if cached:  # the mask's length follows from the others'
        rest = tuple(spec for spec in specs if spec.name != "attention_mask")
        if not ports.bind(graph, Source(None, rest)).open_ports():
            specs = list(rest)
    return make_feeds(ports.bind(graph, Source(None, tuple(specs))))


def _resize_data(spec: InputSpec, shape: Sequence[int]) -> Array:
    """Repeat the values. Those of a decoder's cache stay in their own head."""
    if not (ports.CACHE_INPUT.match(spec.name or "") and spec.data.size):
        return np.resize(spec.data, shape)
    places = (np.arange(new) % old for new, old in zip(shape, spec.shape, strict=True))
    return np.asarray(spec.data[np.ix_(*places)])
