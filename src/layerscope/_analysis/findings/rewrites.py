"""The lossless rewrites of `optimize` that match a model, with the time that they can save."""

from collections.abc import Iterator, Sequence

from layerscope._analysis.findings.context import OWN_RULE, RewriteMatch, RunContext
from layerscope._base.units import plural
from layerscope._records import Finding

OPTIONAL_SHARE = 0.03
"""A rewrite that changes what the model needs of a runtime is reported from this share."""


def matching_rewrites(context: RunContext, earlier: Sequence[Finding]) -> Iterator[Finding]:
    """Report each rewrite that touches timed kernels, unless an `earlier` finding advises it."""
    lossless = [finding for finding in earlier if finding.effect in ("exact", "rounding")]
    advised = {index for finding in lossless if finding.command for index in finding.kernels}
    for match in context.rewrites:
        indices = _touched_kernels(context, match)
        if not context.time(indices) or advised.issuperset(indices):
            continue
        if match.fuses and len(indices) <= match.places:
            continue
        if match.optional and context.share(indices) < OPTIONAL_SHARE:
            continue
        yield context.make_finding(
            match.name,
            indices,
            message=f"The rewrite {match.name} applies to {plural(len(indices), 'kernel')} "
            f"({context.describe_types(indices)}){context.time_suffix(indices)}.",
            advice=match.advice,
            effect="rounding",
            source=OWN_RULE,
            saving_us=context.time(indices),
            flags=match.flags,
        )


def _touched_kernels(context: RunContext, match: RewriteMatch) -> list[int]:
    """The kernels of an exported model are matched to its source, but keep the nodes' names."""
    return context.select(
        lambda kernel: (
            kernel.name in match.nodes
            or ((op := context.operator(kernel)) is not None and op.name in match.nodes)
        )
    )
