"""Post-processing at the end of a model, and the `--outputs` that cuts it off."""

import re
from collections.abc import Iterator, Sequence

from layerscope._analysis import patterns
from layerscope._analysis.findings.context import OWN_RULE, RunContext, is_boundary
from layerscope._records import CONTRACTIONS, Finding, Kernel

POST_PROCESSING_SHARE = 0.1
CUT_OFF = "Cut it off the end of the model with --outputs, and compute it in the application."

_DETECTION = re.compile(r"(?i)detection_?(postprocess|output)|non_?max_?suppression|nms\b")


def is_detection(kernel: Kernel) -> bool:
    return bool(_DETECTION.search(kernel.op or kernel.name))


def post_processing(context: RunContext) -> Iterator[Finding]:
    indices = context.select(is_detection) or _find_box_decoding(context)
    if context.traits.fast_post_processing or not (context.timed or context.unit == "NPU"):
        return
    if context.is_significant(indices, POST_PROCESSING_SHARE):
        yield context.make_finding(
            "post-processing",
            indices,
            message=f"The model ends in post-processing ({context.describe_types(indices)})"
            f"{context.time_suffix(indices)}.",
            advice=f"{CUT_OFF} Some of the work moves there, but boxes with a low score can then "
            "be dropped before they are decoded.",
            effect="exact",
            source="rknn_model_zoo FAQ" if context.unit == "NPU" else OWN_RULE,
            saving_us=context.time(indices),
            flags=cut_flags(context, indices),
        )


def _find_box_decoding(context: RunContext) -> list[int]:
    """Find the kernels after an NPU's last convolutions that gate, scale and join their results."""
    contractions = context.select(lambda kernel: kernel.kind in CONTRACTIONS)
    if context.unit != "NPU" or not contractions:
        return []
    tail = _decoding_kernels(context)
    kinds = [context.kernels[index].kind for index in tail]
    concatenates = any("cat" in (context.kernels[index].op or "").lower() for index in tail)
    convolutional = context.kernels[contractions[-1]].kind == "convolution"
    return tail if convolutional and concatenates and kinds.count("elementwise") >= 3 else []


def _decoding_kernels(context: RunContext) -> list[int]:
    """The kernels that no contraction follows, in the graph or else in the log."""
    if context.adjacency:
        return sorted(context.kernels_of(patterns.find_decoding(context.adjacency)))
    contractions = context.select(lambda kernel: kernel.kind in CONTRACTIONS)
    if context.partial or not context.ordered or not contractions:
        return []
    tail = range(contractions[-1] + 1, len(context.kernels))
    return [index for index in tail if not is_boundary(context.kernels[index])]


def is_decoding(context: RunContext, indices: Sequence[int]) -> bool:
    """Whether these kernels all come after the model's last contractions."""
    return set(indices) <= set(_decoding_kernels(context))


def cut_flags(context: RunContext, indices: Sequence[int]) -> tuple[str, str] | None:
    """The flag that removes these kernels and all that follow. A log alone gives no names."""
    graph = context.adjacency
    if not (graph and context.graph):
        return "--outputs", "NAMES"
    removed = {op for index in indices for op in context.kernels[index].operators}
    for index in range(len(graph.ops)):
        if removed.intersection(graph.predecessors(index)):
            removed.add(index)
    if any(graph.ops[i].kind in CONTRACTIONS for i in removed - patterns.find_decoding(graph)):
        return None  # a second stage of the model follows
    names = [tensor.name for tensor in patterns.find_cut(graph, removed)]
    if context.graph.framework != "onnx":  # its export names the tensors differently
        names = list(dict.fromkeys(graph.ops[graph.producer[name]].path for name in names))
    return ("--outputs", ",".join(names)) if names and all(names) else ("--outputs", "NAMES")
