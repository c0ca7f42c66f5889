"""The cache of a language model, and the cost of generating one more token."""

import re
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from layerscope._base.errors import describe
from layerscope._readers.pytorch import calls, internals, nested
from layerscope._readers.pytorch.calls import Call
from layerscope._readers.pytorch.recorder import Recorder
from layerscope._readers.pytorch.shape_only import NeedsValues
from layerscope._readers.pytorch.shapes import RejectedError
from layerscope._records import DecodeStep, Graph

_CACHES = ("cache", "past_key_values", "cache_params")
_LIMITS = ("max_position_embeddings", "max_target_positions")
_FULL = "The input fills the model's context. Give one token fewer to count a decoding step."
_ONE_PASS = re.compile(r"For\w*(Classification|QuestionAnswering|MultipleChoice)$")
_TOKENS = ("decoder_input_ids", "decoder_inputs_embeds", "input_ids", "inputs_embeds")


def with_step(graph: Graph, module: Any, call: Call, recorder: Recorder) -> Graph:
    """The graph with its decoding step, if the model keeps a cache as Hugging Face's do."""
    names = calls.signature(module).positional
    cache = next((name for name in _CACHES if name in names), None)
    given = {**dict(zip(names, call.args, strict=False)), **call.kwargs}
    tokens = next((name for name in _TOKENS if given.get(name) is not None), None)
    if not (cache and tokens and _is_decoder(module)) or given.get(cache) is not None:
        return graph
    try:
        return replace(graph, decode=_step(module, given, cache, tokens, recorder))
    except (Exception, NeedsValues) as error:
        if isinstance(error, RejectedError | IndexError) and _is_full(module, given[tokens]):
            return replace(graph, notes=(*graph.notes, _FULL))
        doubt = f"A decoding step could not be counted: it raised {describe(error, 160)}."
        return replace(graph, warnings=(*graph.warnings, doubt))


def _is_full(module: Any, tokens: Any) -> bool:
    config = getattr(module, "config", None)
    return any(getattr(config, key, None) == tokens.shape[1] for key in _LIMITS)


def _is_decoder(module: Any) -> bool:
    """Encoders such as BERT take a cache too, and use it only when configured as decoders."""
    config = getattr(module, "config", None)
    if _ONE_PASS.search(internals.class_name(module)):
        return False
    if getattr(config, "is_encoder_decoder", False):
        return True
    generates = hasattr(module, "can_generate") and module.can_generate()
    return bool(generates or getattr(config, "is_decoder", True))


def _step(
    module: Any, given: Mapping[str, Any], cache: str, tokens: str, recorder: Recorder
) -> DecodeStep | None:
    encoded: list[Any] = []
    with recorder.recording(), ExitStack() as stack:
        if tokens.startswith("decoder_"):  # each model wants its encoder's own type of result
            encoder = module.get_encoder()
            stack.enter_context(encoder.register_forward_hook(lambda *a: encoded.append(a[-1])))
        prefill = module(**{**given, "use_cache": True})
    if (state := getattr(prefill, cache, None)) is None:
        return None
    # Counters and positions in a cache are not keys or values.
    held = {id(t): t for t in nested.tensors(state) if t.dim() >= 3}
    stored = tuple(map(recorder.record_of, held.values()))
    batch, context = given[tokens].shape[:2]
    following = {cache: state, "use_cache": True}
    if tokens.startswith("decoder_"):
        following["encoder_outputs"] = encoded[0] if encoded else given["encoder_outputs"]
        following["attention_mask"] = given.get("attention_mask")
    elif (mask := given.get("attention_mask")) is not None and mask.dim() == 2:
        following["attention_mask"] = torch.ones(
            batch, context + 1, dtype=torch.long, device=mask.device
        )
    with recorder.recording():
        following[tokens] = given[tokens][:, -1:]
    with recorder.recording() as ops:
        module(**following)
    return DecodeStep(context, tuple(ops), stored)
