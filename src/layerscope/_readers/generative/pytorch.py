"""A Hugging Face decoder or encoder-decoder."""

from dataclasses import replace

import torch

from layerscope._base.errors import RunError, describe
from layerscope._readers import dispatch
from layerscope._readers.generative.generator import (
    Generator,
    decoder_prompt,
    extend_tokens,
    refuse_model,
)
from layerscope._readers.pytorch import calls, hub
from layerscope._readers.pytorch.live import inference
from layerscope._records import Graph, Phase
from layerscope._request import Array, Feeds, Loaded
from layerscope._worker.generators.torch import CACHES, Calls


class TorchGenerator(Generator):
    def __init__(self, loaded: Loaded) -> None:
        module = loaded.module
        if not hub.is_transformer(module):
            raise refuse_model(loaded.name, "it is not a transformers model")
        self._parameters = calls.signature(module).positional
        if not (module.can_generate() and set(CACHES) & set(self._parameters)):
            raise refuse_model(
                loaded.name,
                f"{type(module).__name__} does not decode with a cache",
                "If the model has a class that does, name it, as in --class AutoModelForCausalLM.",
            )
        self.loaded = replace(loaded, notes=())  # they describe the inputs of a single pass
        self.has_encoder = bool(module.config.is_encoder_decoder)
        self.reads_text = module.main_input_name == "input_ids"
        text = getattr(module.config, "decoder", None) or module.config.get_text_config()
        self.config = {**module.config.to_dict(), **text.to_dict()}
        self.config["decoder_start_token_id"] = module.generation_config.decoder_start_token_id

    def read_inputs(self) -> dict[str, Array]:
        feeds = dispatch.feeds(self.loaded)
        return {name: array for name, array in feeds.items() if not name.startswith("decoder_")}

    def load_phases(self, feeds: Feeds, context: int) -> dict[Phase, Loaded]:
        tokens, module = decoder_prompt(feeds), self.loaded.module
        phases: dict[Phase, Loaded] = {}
        with inference(self.loaded, copy_values=False), torch.no_grad():
            model = Calls(module, dict(feeds))
            try:
                model.encode()
                prefill = model.keywords(tokens)
                model.decode(extend_tokens(tokens, context))
            except Exception as error:  # the model's own code may raise anything
                raise RunError(f"{self.loaded.name} raised {describe(error)}.") from error
        if model.encoder:
            encoder = module.get_encoder()
            phases["encoder"] = replace(self.loaded, module=encoder, args=(), kwargs=model.encoder)
        phases["prefill"] = replace(self.loaded, args=(), kwargs=prefill)
        phases["decode"] = replace(self.loaded, args=(), kwargs=model.keywords(tokens[:, -1:]))
        return phases

    def count(self, feeds: Feeds, context: int) -> list[Graph]:
        tokens = decoder_prompt(feeds)
        graph = self._read(feeds, tokens)
        if context != tokens.shape[1]:
            graph = replace(graph, decode=self._read(feeds, extend_tokens(tokens, context)).decode)
        return [graph]

    def _read(self, feeds: Feeds, tokens: Array) -> Graph:
        arrays = {**feeds, "decoder_input_ids" if self.has_encoder else "input_ids": tokens}
        keywords: dict[str, object] = {"use_cache": False}
        for name, array in arrays.items():
            dtype = self.loaded.module.dtype if array.dtype.kind == "f" else None
            keywords[name] = torch.tensor(array, dtype=dtype)
        if "logits_to_keep" in self._parameters:
            keywords["logits_to_keep"] = 1
        return dispatch.read(replace(self.loaded, args=(), kwargs=keywords))
