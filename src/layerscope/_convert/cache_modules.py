"""Wraps a Hugging Face model so that its key-value cache is plain inputs and outputs.

The names are those of Hugging Face Optimum, which most programs that generate from ONNX expect.
"""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

# An exporter fixes a size of 0 or 1, and may take two equal sizes for one.
_BATCH, _NEW, _PAST, _SOURCE = 2, 3, 5, 7
WRAPPED = "wrapped"
"""The attribute that holds the model, and so the start of every name that an exporter makes."""


class Port(NamedTuple):
    """An example of an input or output, and the names of its free axes."""

    example: Tensor
    axes: Mapping[int, str]


class Part(torch.nn.Module):  # type: ignore[misc]
    """One file of the export. It takes its `inputs` and gives its `outputs`, both in order."""

    inputs: dict[str, Port]
    outputs: dict[str, Mapping[int, str]]

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.wrapped = model
        self.training = False

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return self.run(dict(zip(self.inputs, tensors, strict=True)))

    def run(self, given: dict[str, Tensor]) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def call(self, cache: Any, **inputs: object) -> Any:
        """Call the model with a cache, whose keyword depends on the version of transformers."""
        keyword = "cache" if self.accepts("cache") else "past_key_values"
        return self.wrapped(**inputs, **{keyword: cache}, use_cache=True, return_dict=True)

    def accepts(self, keyword: str) -> bool:
        return keyword in inspect.signature(self.wrapped.forward).parameters

    def add_cache(self, cache: Any, side: str = "") -> None:
        """Add the ports of the self-attention cache, from an example of it."""
        for name, tensor in _name_tensors(cache, side).items():
            self.inputs[f"past_key_values.{name}"] = Port(tensor, _axes(2, "past_sequence_length"))
            self.outputs[f"present.{name}"] = _axes(2, "total_sequence_length")


class Decoder(Part):
    """A decoder without an encoder, such as Llama or GPT-2."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.inputs = {
            "input_ids": Port(_tokens(_NEW), _axes(1, "sequence_length")),
            "attention_mask": Port(_tokens(_PAST + _NEW), _axes(1, "total_sequence_length")),
        }
        if self.accepts("position_ids"):
            positions = torch.arange(_PAST, _PAST + _NEW).repeat(_BATCH, 1)
            self.inputs["position_ids"] = Port(positions, _axes(1, "sequence_length"))
        self.outputs = {"logits": _axes(1, "sequence_length")}
        cache = DynamicCache()  # without a config it keeps all tokens, and masks do any windowing
        self.call(cache, input_ids=_tokens(_PAST))
        self.add_cache(cache)

    def run(self, given: dict[str, Tensor]) -> tuple[Tensor, ...]:
        cache = _fill_cache([given.pop(name) for name in self.inputs if name.startswith("past_")])
        return self.call(cache, **given).logits, *_name_tensors(cache).values()


class Encoder(Part):
    """An encoder, with the projections that give the decoder's cross-attention keys and values."""

    def __init__(self, model: Any, example: Tensor) -> None:
        super().__init__(model)
        name = model.main_input_name
        self.is_text = name == "input_ids"
        if self.is_text:
            port = Port(_tokens(_SOURCE), _axes(1, "encoder_sequence_length"))
            self.inputs = {name: port, "attention_mask": Port(_tokens(_SOURCE), port.axes)}
        else:
            batch = example[:1].float().repeat_interleave(_BATCH, 0)
            is_wave = example.dim() == 2
            self.inputs = {name: Port(batch, _axes(1, "samples") if is_wave else _axes())}
        self.is_free = len(self.inputs[name].axes) > 1
        self.hidden, self.cache = self._start({n: p.example for n, p in self.inputs.items()}, _PAST)
        self.outputs = {"last_hidden_state": self.source_axes(1)}
        for name in _name_tensors(self.cache.cross_attention_cache, "encoder."):
            self.outputs[f"present.{name}"] = self.source_axes(2)

    def source_axes(self, axis: int) -> Mapping[int, str]:
        return _axes(axis, "encoder_sequence_length") if self.is_free else _axes()

    def run(self, given: dict[str, Tensor]) -> tuple[Tensor, ...]:
        """Run the decoder too, which is how any model fills this cache. The exporter prunes it."""
        hidden, cache = self._start(given, 1)
        return hidden, *_name_tensors(cache.cross_attention_cache).values()

    def _start(self, given: Mapping[str, Tensor], tokens: int) -> tuple[Tensor, Any]:
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        ids = torch.ones(next(iter(given.values())).shape[0], tokens, dtype=torch.long)
        return self.call(cache, **given, decoder_input_ids=ids).encoder_last_hidden_state, cache


class CrossDecoder(Part):
    """The decoder of an `Encoder`. It reads the source only through the cross-attention cache."""

    def __init__(self, model: Any, encoder: Encoder) -> None:
        super().__init__(model)
        self._width = encoder.hidden.shape[-1]
        self.inputs = {"input_ids": Port(_tokens(_NEW), _axes(1, "sequence_length"))}
        if encoder.is_text:
            self.inputs["encoder_attention_mask"] = encoder.inputs["attention_mask"]
        self.outputs = {"logits": _axes(1, "sequence_length")}
        self.add_cache(encoder.cache.self_attention_cache, "decoder.")
        for name, tensor in _name_tensors(encoder.cache.cross_attention_cache, "encoder.").items():
            self.inputs[f"past_key_values.{name}"] = Port(tensor, encoder.source_axes(2))

    def run(self, given: dict[str, Tensor]) -> tuple[Tensor, ...]:
        own, cross = ([t for n, t in given.items() if s in n] for s in (".decoder.", ".encoder."))
        cache = EncoderDecoderCache(_fill_cache(own), _fill_cache(cross))
        batch, _, length, _ = cross[0].shape
        result = self.call(
            cache,
            decoder_input_ids=given["input_ids"],
            attention_mask=given.get("encoder_attention_mask"),
            # With a filled cache, the model reads only the shape of this.
            encoder_outputs=BaseModelOutput(torch.zeros(batch, length, self._width)),
        )
        return result.logits, *_name_tensors(cache.self_attention_cache).values()


def _axes(axis: int = 0, name: str = "batch_size") -> Mapping[int, str]:
    return {0: "batch_size", axis: name}


def _tokens(length: int) -> Tensor:
    return torch.ones(_BATCH, length, dtype=torch.long)


def _name_tensors(cache: Any, side: str = "") -> dict[str, Tensor]:
    return {
        f"{number}.{side}{name}": tensor.contiguous()
        for number, layer in enumerate(cache.layers)
        for name, tensor in (("key", layer.keys), ("value", layer.values))
    }


def _fill_cache(tensors: Sequence[Tensor]) -> Any:
    """Set the tensors directly, as `update` would add a copy of each to the graph."""
    cache = DynamicCache()
    for number, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
        cache.update(keys, values, number)
        cache.layers[number].keys, cache.layers[number].values = keys, values
    return cache
