"""Changes that keep the outputs and pay on some targets. A rewrite is a rule and a line here."""

from collections.abc import Mapping
from typing import NamedTuple

from layerscope._onnx.editing import Rule
from layerscope._onnx.rewrites import activations, convolutions, normalization, pooling, shuffles


class Rewrite(NamedTuple):
    """`opset` is the oldest that has the operators which the rule writes."""

    rule: Rule
    opset: int = 7


REWRITES: Mapping[str, Rewrite] = {
    "fold-batchnorm": Rewrite(convolutions.fold_batchnorm),
    "focus-conv": Rewrite(convolutions.focus_conv),
    "spp-cascade": Rewrite(pooling.spp_cascade),
    "shuffle-gather": Rewrite(shuffles.shuffle_gather),
    "mish-sigmoid": Rewrite(activations.mish_sigmoid),
    "fuse-hardswish": Rewrite(activations.fuse_hardswish),
    "fuse-layernorm": Rewrite(normalization.fuse_layernorm, opset=17),
    "fuse-gelu": Rewrite(activations.fuse_gelu, opset=20),
}
