"""Chooses a data type for each input that the user gave only a shape for."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import nn

from layerscope._readers.pytorch import calls, internals, shape_only, weights
from layerscope._readers.pytorch.calls import ModelCall
from layerscope._readers.pytorch.failures import ForwardError
from layerscope._readers.pytorch.scopes import list_modules
from layerscope._readers.pytorch.tracing import Tracer, has_untraceable_readers, is_on_meta
from layerscope._request import InputSpec

_INDEX_NAME = re.compile(r"(^|_)(ids|labels|lengths?)$|^(attention|decoder_attention)_mask$")
_FLOAT_NAMES = ("pixel_values", "input_values", "input_features", "inputs_embeds")
_MAX_GUESSED = 4


def choose_input_dtypes(
    module: nn.Module, specs: Sequence[InputSpec], keywords: Mapping[str, object]
) -> ModelCall:
    """Try the weights' type, int64 and complex numbers, and return the call that gets furthest."""
    names = calls.spec_names(module, specs)
    specs = [_set_dtype_from_name(spec, name) for spec, name in zip(specs, names, strict=True)]
    free = [
        index
        for index, spec in enumerate(specs)
        if not (spec.dtype or spec.items or names[index] in _FLOAT_NAMES)
    ]

    def call_with(types: Sequence[str | None]) -> ModelCall:
        chosen = dict(zip(free, types, strict=False))
        typed = [replace(s, dtype=chosen.get(index, s.dtype)) for index, s in enumerate(specs)]
        return calls.from_specs(module, typed, keywords)

    layers = [layer.module for layer in list_modules(module)] if free else []
    floats, has_embedding = _float_types(layers), any(map(_is_embedding, layers))
    orders: list[Sequence[str | None]] = []
    for index in free:
        if len(specs[index].shape) > 2:  # token ids usually have at most two axes
            orders.append((*floats, "int64") if has_embedding else floats)
        else:
            orders.append(("int64", *floats) if has_embedding else (*floats, "int64"))
    if len(free) > _MAX_GUESSED or all(len(order) == 1 for order in orders):
        return call_with(())
    tried = []
    for types in itertools.product(*orders):
        call = call_with(types)
        if (reached := _count_accepted_ops(module, call)) == math.inf:
            return call
        tried.append((reached, call))
    return max(tried, key=lambda attempt: attempt[0])[1]


def _set_dtype_from_name(spec: InputSpec, name: str) -> InputSpec:
    if spec.dtype or spec.items:
        return spec
    if name.endswith("padding_mask"):
        return replace(spec, dtype="bool")
    if _INDEX_NAME.search(name) and len(spec.shape) <= 2:
        return replace(spec, dtype="int64")
    return spec


def _is_embedding(module: nn.Module) -> bool:
    is_standard = isinstance(module, nn.Embedding | nn.EmbeddingBag)
    return is_standard or "Embedding" in internals.class_name(module)


def _float_types(layers: Sequence[nn.Module]) -> tuple[str | None, ...]:
    """Return the floating-point types to try. None is the real type of the weights."""
    tables = [internals.tensor_tables(layer)[0] for layer in layers]
    dtypes = {tensor.dtype for table in tables for _, tensor in table.items() if tensor is not None}
    complex_types = [weights.dtype_name(dtype) for dtype in dtypes if dtype.is_complex][:1]
    has_real = any(dtype.is_floating_point for dtype in dtypes)
    return (None, *complex_types) if has_real else (*complex_types, None)


def _count_accepted_ops(module: nn.Module, call: ModelCall) -> float:
    """Count the operators that run before one rejects the inputs. Infinity means none does."""
    on_meta = is_on_meta(module)
    if on_meta or not has_untraceable_readers(list_modules(module)):
        try:
            return _count_until_error(Tracer(module, shape_only=True), call)
        except shape_only.NeedsValues as error:
            if not error.__cause__:
                return math.inf
            if on_meta:
                return 0
    return _count_until_error(
        Tracer(module, shape_only=False), calls.fill_meta_inputs(module, call)
    )


def _count_until_error(tracer: Tracer, call: ModelCall) -> float:
    try:
        tracer.graph(call, decode=False)
    except ForwardError as error:
        if not isinstance(error.__cause__, shape_only.UntracedOperatorError):
            return len(tracer.recorder.ops)
    return math.inf
