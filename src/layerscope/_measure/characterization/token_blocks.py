"""The blocks that transformers and their relatives are made of, with sizes drawn at random.

The blocks of `TokenBlocks` take and return batch x tokens x width, and those of `HybridBlocks`
take and return images.
"""

from math import isqrt
from random import Random

from layerscope._measure.characterization.conv_blocks import ConvBlocks
from layerscope._measure.characterization.network import Network, Value

_HEAD_WIDTHS = (16, 32, 32, 64, 64)
_ALONE = "relu relu6 leaky_relu sigmoid tanh hardsigmoid hardswish mish square"


class TokenBlocks:
    def __init__(self, net: Network, random: Random, activation: str) -> None:
        self.net, self.pick, self.activation = net, random.choice, activation

    def norm(self, x: Value) -> Value:
        return self.net.norm(x, "layer_norm")

    def residual(self, x: Value, y: Value) -> Value:
        if self.pick((True, False, False)):
            y = self.net.binary("mul", y, self.net.weight(y.shape[-1]))
        return self.net.binary("add", x, y)

    def mlp(self, x: Value) -> Value:
        y = self.net.linear(x, x.shape[-1] * self.pick((2, 4, 4)))
        return self.net.linear(self.net.apply(y, self.activation), x.shape[-1])

    def attend(self, x: Value) -> Value:
        net, (batch, tokens, width) = self.net, x.shape
        heads = width // self.pick([n for n in _HEAD_WIDTHS if width % n == 0])
        if self.pick((True, True, False)):
            joint = net.reshape(net.linear(x, 3 * width), batch, tokens, 3, heads, -1)
            parts = net.split(net.transpose(joint, 2, 0, 3, 1, 4), 0, 3)
            query, key, value = (net.reshape(part, *part.shape[1:]) for part in parts)
        else:
            parts = [net.reshape(net.linear(x, width), batch, tokens, heads, -1) for _ in range(3)]
            query, key, value = (net.transpose(part, 0, 2, 1, 3) for part in parts)
        form = self.pick(("plain", "plain", "biased", "biased", "linear"))
        if form == "plain":
            y = net.attention(query, key, value)
        elif form == "linear":
            key = net.transpose(net.softmax(key, 2), 0, 1, 3, 2)
            y = net.matmul(query, net.matmul(key, value))
        else:
            scores = net.matmul(query, net.transpose(key, 0, 1, 3, 2))
            scores = net.binary("add", scores, net.weight(1, heads, tokens, tokens))
            y = net.matmul(net.softmax(scores), value)
        return net.linear(net.reshape(net.transpose(y, 0, 2, 1, 3), *x.shape), width)

    def encoder(self, x: Value) -> Value:
        if self.pick((True, False, False, False)):  # with the norms last, as in BERT
            x = self.norm(self.net.binary("add", x, self.attend(x)))
            return self.norm(self.net.binary("add", x, self.mlp(x)))
        x = self.residual(x, self.attend(self.norm(x)))
        return self.residual(x, self.mlp(self.norm(x)))

    def windows(self, x: Value) -> Value:
        """Attend inside square windows, after shifting the image of tokens."""
        net, (_, tokens, width) = self.net, x.shape
        side = isqrt(tokens)
        window = next(size for size in (7, 8, 6, 5, 4, side) if side % size == 0)
        y = net.reshape(self.norm(x), 1, side, side, width)
        for axis in self.pick(((), (1, 2))):
            y = net.concat([net.slice(y, axis, 2, side), net.slice(y, axis, 0, 2)], axis)
        count = side // window
        y = net.transpose(net.reshape(y, count, window, count, window, width), 0, 2, 1, 3, 4)
        y = self.attend(net.reshape(y, -1, window * window, width))
        y = net.transpose(net.reshape(y, count, count, window, window, width), 0, 2, 1, 3, 4)
        x = self.residual(x, net.reshape(y, *x.shape))
        return self.residual(x, self.mlp(self.norm(x)))

    def mixer(self, x: Value) -> Value:
        y = self.net.linear(self.net.transpose(self.norm(x), 0, 2, 1), x.shape[1])
        x = self.residual(x, self.net.transpose(y, 0, 2, 1))
        return self.residual(x, self.gated_mlp(self.norm(x)))

    def gated_mlp(self, x: Value) -> Value:
        gate, y = self.net.split(self.net.linear(x, 4 * x.shape[-1]), 2, 2)
        y = self.net.binary("mul", self.net.apply(gate, self.activation), y)
        return self.net.linear(y, x.shape[-1])

    def language(self, x: Value) -> Value:
        """A decoder's block, whose RMSNorm is written out."""
        for layer in (self.attend, self.gated_mlp):
            power = self.net.reduce(self.net.apply(x, "square"), "mean", 2)
            root = self.net.apply(self.net.binary("add", power, self.net.weight(1)), "sqrt")
            y = self.net.binary("div", x, root)
            x = self.residual(x, layer(self.net.binary("mul", y, self.net.weight(x.shape[-1]))))
        return x

    def sequence(self, x: Value) -> Value:
        """A block for sound: one-dimensional convolutions, and an LSTM."""
        net, width = self.net, x.shape[-1]
        y = net.conv(net.transpose(x, 0, 2, 1), width, self.pick((3, 9, 15)), groups=width)
        y = net.apply(net.conv(y, width, self.pick((1, 3, 5))), self.activation)
        return net.transpose(net.lstm(net.transpose(y, 2, 0, 1), width), 1, 0, 2)


class HybridBlocks:
    def __init__(self, convs: ConvBlocks, tokens: TokenBlocks) -> None:
        self.net, self.pick, self.convs, self.tokens = convs.net, convs.pick, convs, tokens

    def _enter(self, x: Value, channels: int, stride: int) -> Value:
        channels = max(channels // 16, 2) * 16
        if stride == 1 and x.shape[1] == channels:
            return x
        return self.net.conv(x, channels, self.pick((2, 3)) if stride > 1 else 1, stride)

    def large_kernel(self, x: Value, channels: int, stride: int) -> Value:
        """A depthwise convolution, and then an MLP with the channels last or first."""
        net, x = self.net, self._enter(x, channels, stride)
        channels = x.shape[1]
        y = net.conv(x, channels, self.pick((3, 7, 7, 9)), groups=channels)
        y = self.tokens.norm(net.transpose(y, 0, 2, 3, 1))
        if self.pick((True, False)):
            y = net.transpose(self.tokens.mlp(y), 0, 3, 1, 2)
        else:
            y = self._conv_mlp(net.transpose(y, 0, 3, 1, 2))
        return self._scale_and_add(x, y)

    def _conv_mlp(self, x: Value) -> Value:
        y = self.convs.act(self.net.conv(x, 4 * x.shape[1]))
        return self.net.conv(y, x.shape[1])

    def _scale_and_add(self, x: Value, y: Value) -> Value:
        scaled = self.net.binary("mul", y, self.net.weight(y.shape[1], 1, 1))
        return self.net.binary("add", scaled, x)

    def pool_mixer(self, x: Value, channels: int, stride: int) -> Value:
        net, x = self.net, self._enter(x, channels, stride)
        norm = self.pick(("group_norm", "batch_norm"))
        y = net.norm(x, norm)
        x = self._scale_and_add(x, net.binary("sub", net.pool(y, "average_pool", 3, 1), y))
        return self._scale_and_add(x, self._conv_mlp(net.norm(x, norm)))

    def response_norm(self, x: Value, channels: int, stride: int) -> Value:
        """Normalise by reductions and broadcasts that are written out."""
        net, x = self.net, self._enter(x, channels, stride)
        y = self.convs.act(net.conv(x, 2 * x.shape[1]))
        y = net.transpose(y, 0, 2, 3, 1) if (is_last := self.pick((True, False))) else y
        for axes in ((1, 2), (3,)) if is_last else ((2, 3), (1,)):
            op = self.pick(("sub", "mul", "div"))
            scale = net.reduce(y, "l2_norm" if op == "div" else "mean", *axes)
            if op == "div":
                scale = net.apply(net.binary("add", scale, net.weight(1)), "sqrt")
            y = net.binary("add", net.binary(op, y, scale), net.weight(1))
            y = net.apply(y, self.pick(_ALONE.split()))
        y = net.transpose(y, 0, 3, 1, 2) if is_last else y
        return net.binary("add", net.conv(y, x.shape[1]), x)

    def conv_attention(self, x: Value, channels: int, stride: int) -> Value:
        """Convolutions on large images, and attention on small ones."""
        net, x = self.net, self._enter(x, channels, stride)
        x = self.convs.inverted(x, x.shape[1], 1)
        if x.shape[2] > 28:  # only an MLP on the tokens
            y = self.tokens.norm(net.transpose(net.reshape(x, 1, x.shape[1], -1), 0, 2, 1))
            return net.reshape(net.transpose(self.tokens.mlp(y), 0, 2, 1), *x.shape)
        if x.shape[2] % 2 == 0 and self.pick((True, False)):  # one sequence for each pixel of 2x2
            channels, side = x.shape[1], x.shape[2] // 2
            y = net.transpose(net.reshape(x, channels, side, 2, side, 2), 2, 4, 1, 3, 0)
            y = self.tokens.encoder(net.reshape(y, 4, side * side, channels))
            y = net.transpose(net.reshape(y, 2, 2, side, side, channels), 4, 2, 0, 3, 1)
            return net.reshape(y, *x.shape)
        y = self.tokens.encoder(net.transpose(net.reshape(x, 1, x.shape[1], -1), 0, 2, 1))
        return net.reshape(net.transpose(y, 0, 2, 1), *x.shape)
