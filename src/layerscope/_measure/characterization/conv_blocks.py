"""The blocks that convolutional networks are made of, with sizes that are drawn at random.

Each takes and returns batch x channels x height x width. A block with a stride of 1 is added to
its input if it keeps the channels.
"""

from random import Random

from layerscope._measure.characterization.network import Network, Value


class ConvBlocks:
    """`activation` is the network's own, and its widths are multiples of `multiple`."""

    def __init__(self, net: Network, random: Random, activation: str, multiple: int) -> None:
        self.net, self.pick, self.activation = net, random.choice, activation
        self._multiple = multiple
        self._has_batch_norm = random.random() < 0.3  # most exporters have folded it already
        self._pools_by_mean = random.random() < 0.6

    def width(self, channels: float) -> int:
        return max(round(channels / self._multiple) * self._multiple, 8)

    def conv(
        self, x: Value, channels: int, kernel: int = 1, stride: int = 1, groups: int = 1
    ) -> Value:
        x = self.net.conv(x, channels, kernel, stride, groups)
        return self.net.norm(x, "batch_norm") if self._has_batch_norm else x

    def unit(
        self, x: Value, channels: int, kernel: int = 1, stride: int = 1, groups: int = 1
    ) -> Value:
        return self.act(self.conv(x, channels, kernel, stride, groups))

    def act(self, x: Value) -> Value:
        return self.net.apply(x, self.activation)

    def residual(self, x: Value, y: Value) -> Value:
        return self.net.binary("add", y, x) if x.shape == y.shape else y

    def global_pool(self, x: Value) -> Value:
        return self.net.reduce(x, "mean", 2, 3) if self._pools_by_mean else self.net.global_pool(x)

    def squeeze_excite(self, x: Value) -> Value:
        channels = x.shape[1]
        gate = self.act(self.net.conv(self.global_pool(x), max(channels // self.pick((4, 24)), 4)))
        function = "hardsigmoid" if self.activation == "hardswish" else "sigmoid"
        return self.net.binary("mul", x, self.net.apply(self.net.conv(gate, channels), function))

    def plain(self, x: Value, channels: int, stride: int) -> Value:
        if stride > 1 and self.pick((True, False)):
            x, stride = self.net.pool(x, "max_pool", self.pick((2, 3)), 2), 1
        return self.unit(x, channels, self.pick((3, 3, 3, 5)), stride)

    def basic(self, x: Value, channels: int, stride: int) -> Value:
        y = self.conv(self.unit(x, channels, 3, stride), channels, 3)
        return self.act(self._project_and_add(x, y, stride))

    def _project_and_add(self, x: Value, y: Value, stride: int) -> Value:
        return self.residual(x if x.shape == y.shape else self.conv(x, y.shape[1], 1, stride), y)

    def bottleneck(self, x: Value, channels: int, stride: int) -> Value:
        y = self.unit(self.unit(x, channels), channels, 3, stride)
        return self.act(self._project_and_add(x, self.conv(y, 4 * channels), stride))

    def grouped(self, x: Value, channels: int, stride: int) -> Value:
        per_group = self.pick((4, 8, 8, 16, 24, 32, 48))
        groups = max(2 * channels // per_group, 2)
        y = self.unit(self.unit(x, groups * per_group), groups * per_group, 3, stride, groups)
        y = self.squeeze_excite(y) if self.pick((True, False)) else y
        return self.act(self._project_and_add(x, self.conv(y, 2 * channels), stride))

    def separable(self, x: Value, channels: int, stride: int) -> Value:
        if stride > 1 and self.pick((True, False)):
            x = self.net.pad(x)
        x = self.unit(x, x.shape[1], self.pick((3, 3, 5)), stride, x.shape[1])
        return self.unit(x, 2 * channels)

    def inverted(self, x: Value, channels: int, stride: int) -> Value:
        inner = self.width(x.shape[1] * self.pick((3, 4, 6)))
        y = self.unit(self.unit(x, inner), inner, self.pick((3, 3, 5, 5, 7)), stride, inner)
        if self.activation in ("silu", "hardswish") or self.pick((True, False, False)):
            y = self.squeeze_excite(y)
        return self.residual(x, self.conv(y, channels))

    def fused_inverted(self, x: Value, channels: int, stride: int) -> Value:
        y = self.unit(x, self.width(x.shape[1] * self.pick((2, 4))), 3, stride)
        return self.residual(x, self.conv(y, channels))

    def ghost(self, x: Value, channels: int, stride: int) -> Value:
        half = channels // 2 * self.pick((1, 3))
        y = self.unit(x, half, 1, stride)
        y = self.net.concat([y, self.unit(y, half, 3, 1, half)])
        return self.residual(x, self.conv(y, channels))

    def shuffle(self, x: Value, channels: int, stride: int) -> Value:
        x = self.unit(x, 2 * channels, 1, stride) if stride > 1 or x.shape[1] % 2 else x
        kept, y = self.net.split(x, 1, 2)
        half = y.shape[1]
        y = self.net.concat(
            [kept, self.unit(self.conv(self.unit(y, half), half, 3, 1, half), half)]
        )
        y = self.net.transpose(self.net.reshape(y, 1, 2, half, *x.shape[2:]), 0, 2, 1, 3, 4)
        return self.net.reshape(y, *x.shape)

    def dense(self, x: Value, channels: int, stride: int) -> Value:
        """Normalise before each convolution, and append its channels to the input's."""
        x = self.net.pool(self.conv(x, 2 * channels), "average_pool", 2, 2) if stride > 1 else x
        for _ in range(3):
            y = self.unit(self.act(self.net.norm(x, "batch_norm")), self.pick((64, 128)))
            x = self.net.concat([x, self.net.conv(y, self.width(32), 3)])
        return x

    def branches(self, x: Value, channels: int, stride: int) -> Value:
        x = self.net.pool(x, "max_pool", 3, 2) if stride > 1 else x
        narrow, side = self.width(channels / 2), self.pick((3, 7))
        line = self.act(self.net.conv(self.unit(x, narrow), narrow, (1, side)))
        line = self.act(self.net.conv(line, narrow, (side, 1)))
        pooled = self.net.pool(x, self.pick(("max_pool", "average_pool")), 3, 1)
        square = self.unit(self.unit(x, narrow), channels, 3)
        return self.net.concat([self.unit(x, narrow), line, square, self.unit(pooled, narrow)])

    def cross_stage(self, x: Value, channels: int, stride: int) -> Value:
        x = self.unit(x, 2 * channels, 3, stride) if stride > 1 else x
        kept, y = self.net.split(self.unit(x, 2 * channels), 1, 2)
        z = self.residual(y, self.unit(self.unit(y, channels, self.pick((1, 3))), channels, 3))
        return self.unit(self.net.concat([kept, y, z]), 2 * channels)

    def decoder(self, x: Value, channels: int, stride: int) -> Value:
        """Go down and up again, and join the result to the input."""
        x = self.unit(x, channels, 3, stride)
        y = self.unit(x, channels, 3, 2)
        if mode := self.pick(("nearest", "linear", None)):
            y = self.net.resize(y, mode)
        else:
            y = self.act(self.net.deconv(y, channels, self.pick((2, 4))))
        return self.conv(self.net.concat([x, y]) if x.shape == y.shape else y, channels)
