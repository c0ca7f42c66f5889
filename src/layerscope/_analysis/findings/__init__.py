"""Why a model is slow and what to change. A finding is one function and one line of RULES.

A rule takes a RunContext and yields what `make_finding` builds. docs/findings.md lists each one.
"""

from collections.abc import Callable, Iterator, Sequence

from layerscope._analysis.findings import (
    activations,
    decoding,
    generation,
    placement,
    precision,
    rewrites,
    sizes,
    structure,
)
from layerscope._analysis.findings.context import RunContext
from layerscope._records import Finding

__all__ = ["RunContext", "collect_findings"]

RULES: Sequence[Callable[[RunContext], Iterator[Finding]]] = (
    precision.wrong_precision,
    placement.cpu_fallback,
    placement.portable_kernels,
    activations.costly_activation,
    activations.fused_activation,
    generation.wide_weights,
    generation.copied_cache,
    generation.costly_head,
    generation.unused_logits,
    generation.unmerged_lora,
    placement.copy_overhead,
    decoding.post_processing,
    structure.large_pools,
    structure.focus_layer,
    structure.unfused_batchnorm,
    sizes.misaligned_channels,
    sizes.memory_bound,
    sizes.slow_outlier,
    precision.int8_on_cpu,
)
"""In the order of their usual weight, which ranks the findings whose saving is not known."""


def collect_findings(context: RunContext) -> list[Finding]:
    """Apply every rule. The finding that could save most comes first."""
    found = [finding for rule in RULES for finding in rule(context)]
    found += list(rewrites.matching_rewrites(context, found))
    return sorted(found, key=lambda finding: -(finding.max_saving_us or 0))
