"""Counts a language model's cache, and the cost of generating one more token."""

import re
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from layerscope._base.errors import describe
from layerscope._readers.pytorch import calls, internals, nested
from layerscope._readers.pytorch.calls import ModelCall
from layerscope._readers.pytorch.recorder import Recorder
from layerscope._readers.pytorch.shape_only import NeedsValues
from layerscope._readers.pytorch.shapes import RejectedError
from layerscope._records import DecodeStep, Graph

_CACHES = ("cache", "past_key_values", "cache_params")
_LIMITS = ("max_position_embeddings", "max_target_positions")
_CONTEXT_FULL = (
    "The input fills the model's context. Give one token fewer to count a decoding step."
)
_ONE_PASS = re.compile(r"For\w*(Classification|QuestionAnswering|MultipleChoice)$")
_TOKENS = ("decoder_input_ids", "decoder_inputs_embeds", "input_ids", "inputs_embeds")


def add_decode_step(graph: Graph, module: nn.Module, call: ModelCall, recorder: Recorder) -> Graph:
    """Add the decoding step to the graph, if the model has a Hugging Face cache."""
    names = calls.signature(module).positional
    cache = next((name for name in _CACHES if name in names), None)
    given: dict[str, Any] = {**dict(zip(names, call.args, strict=False)), **call.kwargs}
    tokens = next((name for name in _TOKENS if given.get(name) is not None), None)
    if not (cache and tokens and _is_decoder(module)) or given.get(cache) is not None:
        return graph
    try:
        return replace(graph, decode=_trace_step(module, given, cache, tokens, recorder))
    except (Exception, NeedsValues) as error:
        if isinstance(error, RejectedError | IndexError) and _fills_context(module, given[tokens]):
            return replace(graph, notes=(*graph.notes, _CONTEXT_FULL))
        warning = f"A decoding step could not be counted: it raised {describe(error, 160)}."
        return replace(graph, warnings=(*graph.warnings, warning))


def _fills_context(module: nn.Module, tokens: torch.Tensor) -> bool:
    config = getattr(module, "config", None)
    return any(getattr(config, key, None) == tokens.shape[1] for key in _LIMITS)


def _is_decoder(module: nn.Module) -> bool:
    """Return whether the model uses its cache. Encoders such as BERT only accept one."""
    config = getattr(module, "config", None)
    if _ONE_PASS.search(internals.class_name(module)):
        return False
    if getattr(config, "is_encoder_decoder", False):
        return True
    generates = hasattr(module, "can_generate") and module.can_generate()
    return bool(generates or getattr(config, "is_decoder", True))


def _trace_step(
    module: nn.Module, given: Mapping[str, Any], cache: str, tokens: str, recorder: Recorder
) -> DecodeStep | None:
    encoded: list[object] = []
    with recorder.recording(), ExitStack() as stack:
        if tokens.startswith("decoder_"):  # each model wants its encoder's own type of result
            encoder = module.get_encoder()
            stack.enter_context(encoder.register_forward_hook(lambda *a: encoded.append(a[-1])))
        prefill = module(**{**given, "use_cache": True})
    if (state := getattr(prefill, cache, None)) is None:
        return None
    # Counters and positions in a cache are not keys or values.
    tensors = {id(t): t for t in nested.tensors(state) if t.dim() >= 3}
    stored = tuple(map(recorder.record_of, tensors.values()))
    batch, context = given[tokens].shape[:2]
    step_inputs = {cache: state, "use_cache": True}
    if tokens.startswith("decoder_"):
        step_inputs["encoder_outputs"] = encoded[0] if encoded else given["encoder_outputs"]
        step_inputs["attention_mask"] = given.get("attention_mask")
    elif (mask := given.get("attention_mask")) is not None and mask.dim() == 2:
        step_inputs["attention_mask"] = torch.ones(
            batch, context + 1, dtype=torch.long, device=mask.device
        )
    with recorder.recording():
        step_inputs[tokens] = given[tokens][:, -1:]
    with recorder.recording() as ops:
        module(**step_inputs)
    return DecodeStep(context, tuple(ops), stored)
