"""The command line of benchncnn."""

from layerscope._base.errors import LayerscopeError
from layerscope._sessions.job import Invocation


def build_flags(call: Invocation) -> list[str]:
    """After the counts: all cores, no GPU, no pause to cool. Sizes run w, h, d, c: no batch."""
    shapes = []
    batch_axes = call.job.options["inputs"].values()
    for array, axis in zip(call.job.feeds.values(), batch_axes, strict=False):
        sizes = list(array.shape)
        if axis is not None and sizes.pop(axis) != 1:
            raise LayerscopeError("benchncnn runs no batches. Use a batch of 1.")
        shapes.append(f"[{','.join(map(str, reversed(sizes or [1])))}]")
    counts = [str(call.runs), str(call.threads or call.cores)]
    return [*counts, "0", "-1", "0", f"param={call.model}", f"shape={','.join(shapes)}"]
