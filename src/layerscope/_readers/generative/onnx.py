"""An ONNX decoder with its cache as inputs and outputs, and its encoder if it has one."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from layerscope._base import progress
from layerscope._base.errors import LayerscopeError
from layerscope._onnx.file import read_structure
from layerscope._readers import dispatch
from layerscope._readers.generative.files import DecoderFiles, read_json_beside
from layerscope._readers.generative.generator import Generator, decoder_prompt, refuse_model
from layerscope._readers.onnx.ports import declared_ports
from layerscope._records import DecodeStep, Graph, Phase, Shape
from layerscope._request import Array, Feeds, InputSpec, Loaded, Port, Source
from layerscope._worker.generators.onnx_decoder import (
    FILLED_INPUTS,
    PAST,
    PRESENT,
    is_cross_attention,
    is_own_cache,
    make_inputs,
    present_name,
)

_EXPORT = "Export it with its cache, as layerscope export does for a Hugging Face model."


class OnnxGenerator(Generator):
    def __init__(self, loaded: Loaded, files: DecoderFiles) -> None:
        model = read_structure(files.decoder)
        self._ports = declared_ports(model.graph)
        _check_decoder(files, self._ports, {output.name for output in model.graph.output})
        self.loaded, self.files = replace(loaded, notes=()), files
        self.has_encoder = files.encoder is not None
        self._own_ports = dispatch.declared_ports(loaded) or []
        self.reads_text = any(port.name == "input_ids" for port in self._own_ports)
        numbers = {e.key: int(e.value) for e in model.metadata_props if e.value.isdecimal()}
        self.config = {**read_json_beside(files.decoder, "config.json"), **numbers}

    def read_inputs(self) -> dict[str, Array]:
        source, bins = self.loaded.source, self.config.get("num_mel_bins")
        if not source.inputs and bins and self._own_ports[0].name == "input_features":
            frames = 2 * self.config.get("max_source_positions", 1500)
            source = replace(source, inputs=(InputSpec((1, bins, frames), "input_features"),))
        return dispatch.feeds(replace(self.loaded, source=source))

    def load_phases(self, feeds: Feeds, context: int) -> dict[Phase, Loaded]:
        phases: dict[Phase, Loaded] = {}
        encoded: dict[str, Shape] = {}
        if self.files.encoder:
            specs = [_as_spec(port, feeds[port.name]) for port in self._own_ports]
            phases["encoder"] = self._load(self.files.encoder, specs)
            encoded = {t.name: t.shape or () for t in dispatch.read(phases["encoder"]).outputs}
        tokens, first = decoder_prompt(feeds), self.files.prefill or self.files.decoder
        phases["prefill"] = self._load_call(first, tokens, 0, encoded)
        phases["decode"] = self._load_call(self.files.decoder, tokens[:, -1:], context, encoded)
        return phases

    def _load_call(self, path: Path, tokens: Array, past: int, encoded: dict[str, Shape]) -> Loaded:
        """`encoded` has the shapes of the encoder's outputs."""
        batch, hidden = len(tokens), encoded.get("last_hidden_state", ())
        crossed = [shape[2] for name, shape in encoded.items() if name.startswith(PRESENT)]
        frames = crossed[0] if crossed else hidden[1] if hidden else 0
        arrays = {**make_inputs(batch, past, tokens.shape[1]), "input_ids": tokens}
        arrays["encoder_attention_mask"] = np.ones((batch, frames))
        specs = []
        for port in declared_ports(read_structure(path).graph):
            if port.name.startswith(PAST):
                cross_length = frames if past or crossed else 0
                length = cross_length if is_cross_attention(port.name) else past
                heads, width = _cache_sizes(port)
                specs.append(InputSpec((batch, heads, length, width), port.name))
            elif port.name in arrays:
                specs.append(_as_spec(port, arrays[port.name]))
            else:
                specs.append(InputSpec(hidden, port.name))
        return self._load(path, specs)

    def _load(self, path: Path, specs: list[InputSpec]) -> Loaded:
        with progress.details():
            loaded = dispatch.load(Source(path, tuple(specs)), run=self.loaded.to_run)
        return replace(loaded, name=self.loaded.name, notes=())

    def count(self, feeds: Feeds, context: int) -> list[Graph]:
        phases = self.load_phases(feeds, context)
        step = dispatch.read(phases["decode"])
        cache = tuple(tensor for tensor in step.inputs if tensor.name.startswith(PAST))
        prefill = replace(
            dispatch.read(phases["prefill"]), decode=DecodeStep(context, step.ops, cache)
        )
        if not self.files.encoder:
            return [prefill]
        return [prefill, dispatch.read(replace(phases["encoder"], name=self.files.encoder.name))]


def _as_spec(port: Port, array: Array) -> InputSpec:
    return InputSpec(array.shape, port.name, port.dtype, array.astype(port.dtype))


def _cache_sizes(port: Port) -> tuple[int, int]:
    """Return the heads and the head size of a cache input."""
    match port.dims:
        case (_, int(heads), str(), int(width)):
            return heads, width
        case (_, int(heads), int(), int(width)) if is_cross_attention(port.name):
            return heads, width
    raise LayerscopeError(
        f"The cache input {port} does not have the shape batch x heads x length x head size, with "
        f"a free length and fixed heads. {_EXPORT}"
    )


def _check_decoder(files: DecoderFiles, ports: list[Port], outputs: set[str]) -> None:
    name, inputs = files.decoder.name, [port.name for port in ports]
    caches = [port for port in ports if port.name.startswith(PAST)]
    if "input_ids" not in inputs:
        raise refuse_model(name, "it has no input called input_ids")
    if not caches:
        raise refuse_model(name, "it has no past_key_values inputs for a cache", _EXPORT)
    needed = ["logits", *map(present_name, filter(is_own_cache, inputs))]
    if missing := [output for output in needed if output not in outputs]:
        raise refuse_model(name, f"it has no output called {missing[0]}", _EXPORT)
    if other := [n for n in inputs if n not in FILLED_INPUTS and not n.startswith(PAST)]:
        raise LayerscopeError(
            f"{name} has the input {other[0]}, which layerscope can't fill while it generates. It "
            f"fills past_key_values.* and {', '.join(FILLED_INPUTS)}."
        )
    if not files.encoder and any("encoder" in one for one in inputs):
        raise LayerscopeError(
            f"{name} is the decoder of an encoder-decoder, and its encoder is not beside it. Keep "
            "both in one folder, as NAME.onnx and NAME.encoder.onnx, or with decoder and encoder "
            "in otherwise equal names."
        )
    for port in caches:
        _cache_sizes(port)


def describe_ports(path: Path) -> dict[str, tuple[str | None, object]]:
    """Return the dtype and the dimensions of each input, as the worker takes them."""
    ports = declared_ports(read_structure(path).graph)
    return {port.name: (port.dtype, port.dims) for port in ports}


def can_share_cache(path: Path) -> bool:
    """Whether only GroupQueryAttention reads and writes the cache, as that can append in place."""
    graph = read_structure(path).graph
    own = [i.name for i in graph.input if is_own_cache(i.name)]
    names = {*own, *map(present_name, own)}
    users = [node for node in graph.node if names.intersection((*node.input, *node.output))]
    return bool(users) and all(node.op_type == "GroupQueryAttention" for node in users)
