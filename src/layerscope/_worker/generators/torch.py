"""Generates with a Hugging Face model: a live one, or on a board one that was saved for it."""

from __future__ import annotations

import inspect
import os
from typing import TYPE_CHECKING, Any

import torch

from ..adapters import Arrays, Json, Spec
from ..adapters import torch as plain
from .loop import GreedyLoop

if TYPE_CHECKING:
    from ..adapters import Array

CACHES = ("cache", "past_key_values", "cache_params")


class Adapter(GreedyLoop):
    def __init__(self, spec: Spec) -> None:
        super().__init__(_Decoder(spec), spec)


class Calls:
    """Builds the keywords of each call of a model, from the results of the calls before it."""

    def __init__(self, module: Any, feeds: Arrays) -> None:
        self._module, self._names = module, inspect.signature(module.forward).parameters
        self._state: Json = {"use_cache": True}
        if "logits_to_keep" in self._names:
            self._state["logits_to_keep"] = 1
        self.encoder: Json = {
            name: self._tensor(array)
            for name, array in feeds.items()
            if "decoder_input_ids" in feeds and not name.startswith("decoder_")
        }

    def _tensor(self, array: Array) -> torch.Tensor:
        dtype = self._module.dtype if array.dtype.kind == "f" else torch.long
        return torch.tensor(array, dtype=dtype, device=self._module.device)

    def encode(self) -> None:
        if self.encoder:
            self._state["encoder_outputs"] = self._module.get_encoder()(**self.encoder)
        if "attention_mask" in self.encoder:
            self._state["attention_mask"] = self.encoder["attention_mask"]

    def keywords(self, tokens: Array) -> Json:
        return {
            ("decoder_" if self.encoder else "") + "input_ids": self._tensor(tokens),
            **self._state,
        }

    def decode(self, tokens: Array) -> torch.Tensor:
        result = self._module(**self.keywords(tokens))
        cache = next((name for name in CACHES if name in result), None)  # the others are aliases
        if cache is None:
            raise RuntimeError("The model returns no key-value cache, so it can't decode with one.")
        self._state[cache] = result[cache]
        logits: torch.Tensor = result.logits[:, -1]
        return logits


class _Decoder:
    def __init__(self, spec: Spec) -> None:
        module = spec.live[0] if spec.live else _load_saved(os.path.dirname(spec.files[0]))
        self._adapter = plain.Adapter(spec._replace(live=(module, (), {})))
        self._module = self._adapter.call.module
        self._threads: int = self._adapter.facts()["threads"]
        self._is_on_gpu = spec.gpu is not None

    def start(self, feeds: Arrays, positions: int) -> None:
        if torch.get_num_threads() != self._threads:  # global, and another row may share it
            torch.set_num_threads(self._threads)
        self._calls = Calls(self._module, feeds)
        with torch.inference_mode():
            self._calls.encode()
        if self._is_on_gpu:
            torch.cuda.synchronize(self._module.device)

    def decode(self, tokens: Array) -> Array:
        with torch.inference_mode():
            array: Array = self._calls.decode(tokens).float().cpu().numpy()
        return array

    def facts(self) -> Json:
        self._adapter.after_first_run()
        return self._adapter.facts()


def _load_saved(folder: str) -> Any:
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    model = getattr(transformers, config.architectures[0])
    return model.from_pretrained(folder, torch_dtype="auto").eval()
