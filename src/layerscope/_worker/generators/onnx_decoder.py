"""Feeds an ONNX decoder whose cache is its inputs past_key_values.* and its outputs present.*.

`Spec.parts` may name an "encoder", and a "prefill" file that takes the decoder's first call. The
option `generate` has `ports`: for each file, the dtype of each input and the shape of a cache's.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, Dict, Protocol

import numpy as np

from ..adapters import Arrays, Json, Spec

if TYPE_CHECKING:
    from ..adapters import Array

Values = Dict[str, Any]
"""Tensors in the runtime's own type, by name."""

PAST, PRESENT = "past_key_values.", "present."
FILLED_INPUTS = (
    "input_ids",
    "attention_mask",
    "position_ids",
    "cache_position",
    "use_cache_branch",
    "num_logits_to_keep",
    "encoder_attention_mask",
    "encoder_hidden_states",
)


class Network(Protocol):
    """One file in a runtime."""

    def wrap(self, array: Array) -> Any: ...

    def unwrap(self, value: Any) -> Array: ...

    def keep(self, value: Any) -> Any:
        """Return an output in a form that later calls do not overwrite."""

    def call(self, inputs: Values) -> Values:
        """Run once. The outputs are valid at least until the next call has ended."""

    def facts(self) -> Json: ...


def is_cross_attention(name: str) -> bool:
    return ".encoder." in name


def is_own_cache(name: str) -> bool:
    """Whether an input holds the keys or values of the decoder's own tokens, and so grows."""
    return name.startswith(PAST) and not is_cross_attention(name)


def present_name(past: str) -> str:
    return PRESENT + past[len(PAST) :]


def make_inputs(batch: int, past: int, length: int) -> Arrays:
    """Return the inputs that follow from the lengths alone."""
    positions = np.arange(past, past + length)
    return {
        "attention_mask": np.ones((batch, past + length), np.int64),
        "position_ids": np.tile(positions, (batch, 1)),
        "cache_position": positions,
        "use_cache_branch": np.array([past > 0]),
        "num_logits_to_keep": np.array(1),
    }


class OnnxDecoder:
    def __init__(self, spec: Spec, open_network: Callable[[Spec, str], Network]) -> None:
        files = {"decode": spec.files[0], **spec.parts}
        self._networks = {
            phase: open_network(spec._replace(files=[file], feeds={}), phase)
            for phase, file in files.items()
        }
        self._ports: dict[str, dict[str, Any]] = spec.options["generate"]["ports"]
        self._is_shared = bool(spec.options.get("shared_cache"))
        self._state: Values = {}
        self._past = 0

    def start(self, feeds: Arrays, positions: int) -> None:
        self._past, self._state = 0, {}
        batch, wrap = len(next(iter(feeds.values()))), self._networks["decode"].wrap
        for name, (dtype, dims) in self._ports["decode"].items():
            if name.startswith(PAST):
                length = positions if self._is_shared and is_own_cache(name) else 0
                self._state[name] = wrap(np.zeros((batch, dims[1], length, dims[3]), dtype))
        self._encoder_mask = feeds.get("attention_mask")
        if "encoder" in self._networks:
            outputs = self._call("encoder", feeds, {})
            self._state["encoder_hidden_states"] = outputs.get("last_hidden_state")
            self._store_cache(outputs, lambda value: value)

    def decode(self, tokens: Array) -> Array:
        phase = "prefill" if "prefill" in self._networks and not self._past else "decode"
        arrays = {**make_inputs(len(tokens), self._past, tokens.shape[1]), "input_ids": tokens}
        if self._encoder_mask is not None:
            arrays["encoder_attention_mask"] = self._encoder_mask
        outputs, network = self._call(phase, arrays, self._state), self._networks[phase]
        self._store_cache(outputs, None if self._past else network.keep)
        self._past += tokens.shape[1]
        logits = network.unwrap(outputs["logits"])
        return logits[:, -1] if logits.ndim == 3 else logits

    def _call(self, phase: str, arrays: Arrays, state: Values) -> Values:
        network = self._networks[phase]
        return network.call(
            {
                name: state[name] if name in state else network.wrap(_as_input(arrays[name], dtype))
                for name, (dtype, _) in self._ports[phase].items()
            }
        )

    def _store_cache(self, outputs: Values, keep: Callable[[Any], Any] | None) -> None:
        """Cross-attention's cache is made once. In later steps, a file gives empty tensors."""
        for name, value in outputs.items():
            if name.startswith(PRESENT) and not is_cross_attention(name):
                self._state[PAST + name[len(PRESENT) :]] = value
            elif name.startswith(PRESENT) and keep:
                self._state[PAST + name[len(PRESENT) :]] = keep(value)

    def facts(self) -> Json:
        return self._networks["decode"].facts()


def _as_input(array: Array, dtype: str) -> Array:
    return np.require(array, dtype, ["C", "W"])
