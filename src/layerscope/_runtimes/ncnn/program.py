"""The command line of benchncnn."""

from layerscope._base.errors import LayerscopeError
from layerscope._sessions.job import Invocation


def build_flags(call: Invocation) -> list[str]:
    """After the counts come the cores, no GPU and no pause to cool. Sizes are w, h, d, c."""
    shapes = []
    batch_axes = call.job.options["inputs"].values()
    for array, axis in zip(call.job.feeds.values(), batch_axes, strict=False):
        sizes = list(array.shape)
        if axis is not None and sizes.pop(axis) != 1:
            raise LayerscopeError("benchncnn runs no batches. Use a batch of 1.")
        shapes.append(f"[{','.join(map(str, reversed(sizes or [1])))}]")
    counts = [str(call.runs), str(call.threads), _choose_powersave(call)]
    return [*counts, "-1", "0", f"param={call.model}", f"shape={','.join(shapes)}"]


def _choose_powersave(call: Invocation) -> str:
    """Mode 0 binds the threads to all cores, and 2 to the fast ones, whatever --cores said.

    ncnn refuses any other mode with a message, and then leaves the threads on our cores.
    """
    if call.job.target.cores:
        return "-1"
    return "2" if call.threads <= call.fast_cores else "0"
