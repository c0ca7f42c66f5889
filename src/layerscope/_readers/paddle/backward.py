"""The products of a backward pass, worked out from those of the forward pass."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from layerscope._records import CONTRACTIONS, Backward, Op, Tensor


def backward_of(ops: Sequence[Op], trainable: Collection[str]) -> Backward:
    """List the products of the backward pass: one for each factor that needs a gradient.

    Which activations Paddle would keep for the pass is not known.
    """
    needed, products = set(trainable), []
    for op in ops:
        wanted = [tensor.name in needed for tensor in op.inputs]
        if any(wanted) and op.op != "detach":
            needed.update(t.name for t in op.outputs if "float" in (t.dtype or ""))
            if op.kind in CONTRACTIONS:
                products += _gradients(op, wanted)
    return Backward(tuple(products), (Tensor("saved", None, None),))


def _gradients(op: Op, wanted: Sequence[bool]) -> list[Op]:
    if op.kind == "attention":
        return [replace(op, repeat=2)]
    if op.kind == "recurrent":
        skipped = 0 if wanted[0] else 1  # the first matrix meets the input
        through = {**op.attrs, "matrices": op.attrs["matrices"][skipped:]}
        return [op, replace(op, attrs=through)]
    factors = (wanted[0], wanted[2]) if op.op == "deformable_conv" else wanted[:2]
    return [op] * sum(factors)
