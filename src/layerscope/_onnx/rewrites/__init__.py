"""Changes that keep the outputs and are faster on some targets. A rewrite is one line here."""

from collections.abc import Mapping
from typing import NamedTuple

from layerscope._onnx.editing import Editor, Rule
from layerscope._onnx.rewrites import (
    activations,
    affine,
    attention,
    conv1d,
    convolutions,
    lookups,
    normalization,
    pooling,
    rotary,
    shuffles,
)


class Rewrite(NamedTuple):
    """`rules` are applied in order, and `advice` says what they do.

    `opset` is the oldest that has the operators which they write, and `runtime_ops` says that
    only ONNX Runtime has those. A rewrite that `fuses` gains nothing where the runtime fuses too.
    Only one that `may_slow` some target is timed by leaving it out; the others only remove work.
    """

    rules: tuple[Rule, ...]
    advice: str
    opset: int = 7
    runtime_ops: bool = False
    fuses: bool = False
    may_slow: bool = True


REWRITES: Mapping[str, Rewrite] = {
    "fold-batchnorm": Rewrite(
        (convolutions.fold_batchnorm,),
        "Fold each BatchNorm into the convolution before it.",
        may_slow=False,
    ),
    "focus-conv": Rewrite(
        (convolutions.focus_conv,), "Use one stride-2 convolution in place of the slices."
    ),
    "spp-cascade": Rewrite((pooling.spp_cascade,), "Chain small max-pools in place of large ones."),
    "shuffle-gather": Rewrite((shuffles.shuffle_gather,), "Shuffle the channels with one Gather."),
    "onehot-gather": Rewrite(
        (lookups.onehot_gather,),
        "Look up rows of a table, in place of multiplying one-hot vectors by a matrix.",
        opset=11,
        may_slow=False,
    ),
    "pool-first": Rewrite(
        (pooling.pool_first,),
        "Apply the activation before a global max-pool only to the smallest and largest values.",
        may_slow=False,
    ),
    "mish-sigmoid": Rewrite((activations.mish_sigmoid,), "Compute Mish from one sigmoid."),
    "fuse-hardswish": Rewrite(
        (activations.fuse_hardswish,),
        "Write Hardswish in the form that runtimes fuse.",
        fuses=True,
        may_slow=False,
    ),
    "fuse-attention": Rewrite(
        (attention.fuse_attention, rotary.fuse_rotary),
        "Run attention as ONNX Runtime's own MultiHeadAttention operator.",
        opset=9,
        runtime_ops=True,
        fuses=True,
    ),
    "fuse-layernorm": Rewrite(
        (normalization.fuse_layernorm,), "Write LayerNorm as one operator.", opset=17, fuses=True
    ),
    "fuse-gelu": Rewrite(
        (activations.fuse_gelu,), "Write GELU as one operator.", opset=20, fuses=True
    ),
    "fold-scales": Rewrite(
        (
            affine.fold_into_previous,
            affine.fold_into_next,
            affine.merge_into_batchnorm,
            affine.merge_gate_residual,
        ),
        "Fold constant scales and shifts into the convolutions next to them.",
        may_slow=False,
    ),
    "merge-convs": Rewrite(
        (convolutions.merge_convs,), "Merge convolutions that have no activation between them."
    ),
    "conv1d-2d": Rewrite(
        (conv1d.turn_column_conv, conv1d.conv1d_as_2d),
        "Run 1-D convolutions as 2-D ones of height 1, which have faster kernels.",
    ),
}
"""In the order in which to apply them: a later one may change the pattern of an earlier one."""


def apply_rewrite(editor: Editor, name: str) -> int:
    """Apply a rewrite to a tidied model, and return how many nodes it replaced."""
    return sum(map(editor.rewrite, REWRITES[name].rules))
