"""The networks that `characterize` times. A name such as "inverted-3" always gives the same one."""

from collections.abc import Callable, Mapping
from functools import partial
from random import Random

from layerscope._measure.characterization.conv_blocks import ConvBlocks
from layerscope._measure.characterization.network import Network, Value
from layerscope._measure.characterization.token_blocks import HybridBlocks, TokenBlocks

VARIANTS = 6
REFERENCE = "reference-0"
"""It is timed in turn with each other network, and shows how the device's speed drifts."""

_RELUS = ("relu",)
_SMOOTH = ("gelu", "gelu", "gelu", "silu", "relu", "hardswish")


def _build_image_network(
    block: str, activations: tuple[str, ...], width: int, multiple: int, name: str, variant: int
) -> Network:
    """Build a stem, up to four stages of one kind of block, and a classifier."""
    random = Random(name)
    side = random.choice((128, 160, 192, 224, 224, 256))
    net = Network(name, (1, 3, side, side))
    activation = activations[variant % len(activations)]
    convs = ConvBlocks(net, random, activation, multiple or (16, 8, 16, 2, 8, 4)[variant % 6])
    hybrids = HybridBlocks(convs, TokenBlocks(net, random, activation))
    add_block = getattr(convs if hasattr(convs, block) else hybrids, block)
    channels = width * random.choice((0.75, 1, 1, 1.5))
    kernel, stride = random.choice(((3, 2), (3, 2), (3, 2), (7, 2), (4, 4)))
    x = convs.unit(net.input, convs.width(min(channels, 64)), kernel, stride)
    if stride == 2 and width > 24:
        x, stride = net.pool(x, "max_pool", 3, 2), 4
    for stage in range(4):
        x = add_block(x, convs.width(channels), 2 if stage or stride == 2 else 1)
        for _ in range(random.choice((0, 1)) + (stage == 2)):
            x = add_block(x, convs.width(channels), 1)
        channels *= random.choice((1.5, 2, 2))
    x = convs.unit(x, random.choice((512, 960, 1280))) if width < 40 else x
    x = convs.global_pool(x)
    x = convs.act(net.conv(x, 1024)) if random.random() < 0.3 else x
    net.linear(net.reshape(x, 1, -1), random.choice((10, 1000, 1000)))
    return net


def _build_token_network(
    block: str, activations: tuple[str, ...], name: str, variant: int
) -> Network:
    """Build a few blocks of one kind on a square of tokens."""
    random = Random(name)
    sizes = ((14, 192), (7, 768), (16, 384), (28, 96), (10, 512), (20, 128))
    if block == "windows":
        sizes = ((28, 192), (56, 64), (14, 384), (32, 96), (16, 256), (42, 96))
    side, width = sizes[variant % len(sizes)]
    patch = max(224 // side // 4 * 4, 4)
    net = Network(name, (1, 3, side * patch, side * patch))
    x = net.transpose(net.reshape(net.conv(net.input, width, patch, patch), 1, width, -1), 0, 2, 1)
    if block == "encoder":
        x = net.concat([net.weight(1, 1, width), x])
    add_block: Callable[[Value], Value]
    add_block = getattr(TokenBlocks(net, random, activations[variant % len(activations)]), block)
    for _ in range(random.choice((2, 3))):
        x = add_block(x)
    x = net.reduce(net.norm(x, "layer_norm"), "mean", 1)
    net.linear(net.reshape(x, 1, -1), 1000)
    return net


def _build_perceptron(name: str, variant: int) -> Network:
    """Build dense layers on few rows, whose time is that of reading the weights."""
    sizes = ((1, 2048, 4), (1, 256, 8), (8, 1024, 6), (1, 1024, 3), (32, 2048, 6), (4, 64, 12))
    rows, width, depth = sizes[variant % len(sizes)]
    net = Network(name, (1, rows, width) if rows > 1 else (1, width))
    x = net.input
    for _ in range(depth):
        x = net.apply(net.linear(x, width), ("relu", "tanh", "sigmoid")[variant % 3])
    return net


def _build_reference(name: str, variant: int) -> Network:
    net = Network(name, (1, 3, 160, 160))
    blocks = ConvBlocks(net, Random(name), "relu", 16)
    x = blocks.basic(blocks.unit(net.input, 32, 3, 2), 48, 2)
    x = net.apply(blocks.unit(blocks.unit(x, 288), 288, 3, 1, 288), "sigmoid")
    net.global_pool(blocks.basic(blocks.conv(x, 64), 192, 2))
    return net


def _image(
    block: str, activations: tuple[str, ...], width: int, multiple: int = 0
) -> Callable[[str, int], Network]:
    """Without a `multiple` for its channels, each variant has another."""
    return partial(_build_image_network, block, activations, width, multiple)


def _token(block: str, activations: tuple[str, ...]) -> Callable[[str, int], Network]:
    return partial(_build_token_network, block, activations)


_FAMILIES: Mapping[str, Callable[[str, int], Network]] = {
    "inverted": _image("inverted", ("silu", "hardswish", "relu6", "silu", "relu", "relu6"), 24),
    "bottleneck": _image("bottleneck", ("relu", "relu", "silu"), 48),
    "encoder": _token("encoder", _SMOOTH),
    "separable": _image("separable", ("relu6", "hardswish", "relu", "leaky_relu"), 36),
    "basic": _image("basic", ("relu", "leaky_relu", "relu"), 48),
    "large_kernel": _image("large_kernel", ("gelu",), 64),
    "grouped": _image("grouped", ("relu", "relu", "relu", "silu"), 40),
    "cross_stage": _image("cross_stage", ("silu", "leaky_relu", "relu", "mish"), 32),
    "windows": _token("windows", ("gelu",)),
    "dense": _image("dense", _RELUS, 32),
    "ghost": _image("ghost", ("relu", "hardswish", "relu", "silu"), 38),
    "perceptron": _build_perceptron,
    "pool_mixer": _image("pool_mixer", _SMOOTH, 48),
    "decoder": _image("decoder", ("relu", "silu", "leaky_relu"), 40),
    "conv_attention": _image("conv_attention", ("silu", "hardswish", "gelu"), 32),
    "branches": _image("branches", _RELUS, 48),
    "odd_channels": _image("inverted", ("silu", "relu6", "relu"), 19, multiple=1),
    "language": _token("language", ("silu", "gelu")),
    "shuffle": _image("shuffle", _RELUS, 40),
    "response_norm": _image("response_norm", _SMOOTH, 48),
    "plain": _image("plain", ("relu", "relu", "leaky_relu"), 64),
    "mixer": _token("mixer", _SMOOTH),
    "fused_inverted": _image("fused_inverted", ("silu", "relu", "hardswish"), 24),
    "sequence": _token("sequence", ("relu", "silu", "tanh")),
}


def list_networks() -> list[str]:
    """Name the networks in the order to time them. Any beginning of the list is varied."""
    return [f"{family}-{variant}" for variant in range(VARIANTS) for family in _FAMILIES]


def build_network(name: str) -> Network:
    family, _, variant = name.partition("-")
    return (_build_reference if name == REFERENCE else _FAMILIES[family])(name, int(variant))
