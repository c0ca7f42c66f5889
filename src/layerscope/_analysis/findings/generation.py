"""What slows a model that generates: its cache, its head, its adapters and wide weights."""

from collections.abc import Iterator

from layerscope._analysis.decoder_parts import find_lora_adapters, part_of
from layerscope._analysis.findings.context import OWN_RULE, RunContext
from layerscope._analysis.memory_traffic import (
    distinct,
    find_cache_inputs,
    read_weights,
    sum_bytes,
)
from layerscope._base import units
from layerscope._records import DTYPE_BITS, Finding, PartName, Phase

CACHE_SHARE = 0.05
HEAD_SHARE = 0.2
WASTED_HEAD_SHARE = 0.05
ADAPTER_SHARE = 0.02
WEIGHTS_SHARE = 0.3
MIN_WEIGHT_BYTES = 20_000_000
"""Smaller weights stay in a processor's own caches, so their size costs little time."""
INT4_BITS = 5
"""The bits of a 4-bit weight with its share of a float32 scale for each block of 32."""


def _select(context: RunContext, phase: Phase, part: PartName) -> list[int]:
    if context.phase != phase or not context.graph:
        return []
    return context.select(lambda kernel: part_of(kernel, context.parts) == part)


def copied_cache(context: RunContext) -> Iterator[Finding]:
    indices = _select(context, "decode", "cache copies")
    if not (context.graph and context.is_significant(indices, CACHE_SHARE)):
        return
    size = units.size(sum_bytes(find_cache_inputs(context.graph)))
    is_eager = context.traits.eager
    yield context.make_finding(
        "cache-copy",
        indices,
        message=f"The key-value cache of {size} is copied at each step"
        f"{context.time_suffix(indices)}. This cost grows with the context.",
        advice="Allocate the cache once and write each token into it: in transformers, generate "
        'with cache_implementation="static".'
        if is_eager
        else "Use an attention operator that appends to the cache in place, such as ONNX "
        "Runtime's GroupQueryAttention with one buffer bound to both its past and its present.",
        effect="rounding",
        source=OWN_RULE,
        saving_us=context.time(indices),
        flags=None if is_eager else ("--runtime-ops",),
    )


def costly_head(context: RunContext) -> Iterator[Finding]:
    indices = _select(context, "decode", "output head")
    if context.graph and context.is_significant(indices, HEAD_SHARE):
        words = (context.graph.outputs[0].shape or (0,))[-1]
        yield context.make_finding(
            "costly-head",
            indices,
            message=f"The output head scores a vocabulary of {words:,} tokens at each step"
            f"{context.time_suffix(indices)}.",
            advice="Remove the tokens that your application never produces, such as those of "
            "other languages, or store the head in fewer bits.",
            effect="depends",
            source=OWN_RULE,
            saving_us=context.time(indices),
            removes_macs=True,
        )


def unused_logits(context: RunContext) -> Iterator[Finding]:
    indices = _select(context, "prefill", "output head")
    shape = (context.graph.outputs[0].shape or ()) if context.graph and indices else ()
    if len(shape) == 3 and shape[1] > 1 and context.is_significant(indices, WASTED_HEAD_SHARE):
        yield context.make_finding(
            "unused-logits",
            indices,
            message=f"The output head scores all {shape[1]:,} tokens of the prompt, and only the "
            f"last one is used{context.time_suffix(indices)}.",
            advice="Slice the head's input to the last position, as logits_to_keep=1 does in "
            "transformers.",
            effect="exact",
            source=OWN_RULE,
            saving_us=context.time(indices),
            removes_macs=True,
        )


def unmerged_lora(context: RunContext) -> Iterator[Finding]:
    adapters = list(find_lora_adapters(context.adjacency)) if context.adjacency else []
    indices = sorted(context.kernels_of(index for adapter in adapters for index in adapter))
    if context.is_significant(indices, ADAPTER_SHARE):
        yield context.make_finding(
            "unmerged-lora",
            indices,
            message=f"The model runs {units.plural(len(adapters), 'LoRA adapter')} beside the "
            f"layers that they change{context.time_suffix(indices)}.",
            advice="Add each adapter to the weights of its layer, with merge_and_unload() in PEFT. "
            "Do so before you export or quantise the model.",
            effect="rounding",
            source=OWN_RULE,
            saving_us=context.time(indices),
            removes_macs=True,
        )


def wide_weights(context: RunContext) -> Iterator[Finding]:
    """A decoding step reads every weight for one row of arithmetic, so its size sets the time."""
    bits = DTYPE_BITS.get(context.precision or "", 0)
    if context.phase != "decode" or not context.graph or bits < 8:
        return
    weights = read_weights(context.graph.ops)
    indices = context.select(lambda k: k.kind == "matmul" and any(weights[n] for n in k.operators))
    size = sum_bytes(distinct(weights), context.precision)
    if size >= MIN_WEIGHT_BYTES and context.is_significant(indices, WEIGHTS_SHARE):
        yield context.make_finding(
            "int4",
            indices,
            message=f"Each new token reads {units.size(size)} of {context.precision} weights"
            f"{context.time_suffix(indices)}. In 4 bits they take about "
            f"{units.size(size * INT4_BITS / bits)}.",
            advice="Quantise the weights to 4 bits, and check how often the next token stays the "
            "same on your own text. The file that the command writes needs ONNX Runtime.",
            effect="depends",
            source=OWN_RULE,
            saving_us=context.time(indices),
            flags=("--int4", "--runtime-ops", "--data", "SAMPLES"),
        )
