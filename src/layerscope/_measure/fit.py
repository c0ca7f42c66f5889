"""Counts a model that generates at a prompt length, and says whether it fits a chip."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from layerscope._analysis.chips import Chip, as_precision
from layerscope._analysis.fit import estimate_fit
from layerscope._readers.generative import load_generator
from layerscope._readers.generative.generator import decoder_prompt
from layerscope._records import Graph, ReportData
from layerscope._request import Loaded, Source
from layerscope._request.lengths import Lengths

AnyReport = TypeVar("AnyReport", bound=ReportData)


def count_generation(source: Source, lengths: Lengths) -> tuple[Loaded, list[Graph]]:
    """Count the prefill and the last decoding step, which has the largest cache."""
    generator = load_generator(source, run=False)
    feeds = generator.make_feeds(lengths)
    context = decoder_prompt(feeds).shape[1] + max(lengths.new_tokens - 2, 0)
    if limit := generator.context_length:  # the step's own token needs a position too
        context = min(context, limit - 1)
    return generator.loaded, generator.count(feeds, context)


def add_fit(
    report: AnyReport, graphs: Sequence[Graph], chip: Chip, precision: str | None
) -> AnyReport:
    """Add the fit of a model that decodes. Bandwidth alone says nothing useful of its prefill."""
    fit, roofline = estimate_fit(graphs, chip, as_precision(precision)), report.roofline
    if fit and roofline and not roofline.peak_flops_per_s:
        roofline = replace(roofline, min_latency_us=None, limit=None)
    return replace(report, fit=fit, roofline=roofline)
