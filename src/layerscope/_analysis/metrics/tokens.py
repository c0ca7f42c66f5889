"""The metric next-token: whether a language model predicts the same token at each position."""

from layerscope._analysis.metrics.task import Task
from layerscope._request import Array, Feeds, Outputs

NEXT_TOKEN = "next-token"


def is_token_scores(output: Array) -> bool:
    return output.dtype.kind == "f" and output.ndim == 3 and output.shape[-1] > 1


def predict_tokens(outputs: Outputs, feeds: Feeds, task: Task) -> Array:
    """Return the likeliest token after each token of the text. Padding is left out."""
    tokens: Array = outputs[task.output].argmax(-1)
    mask = feeds.get("attention_mask")
    return tokens[mask != 0] if mask is not None and mask.shape == tokens.shape else tokens


def looks_like_decoder(outputs: Outputs, feeds: Feeds) -> bool:
    return "input_ids" in feeds and any(name.startswith("present") for name in outputs)
