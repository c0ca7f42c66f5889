"""A network as a list of steps with shapes, which can be written for ONNX, PyTorch or Paddle."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from layerscope._records import Shape


class Value(NamedTuple):
    """The result of a step, which is given by its index."""

    step: int
    shape: Shape


class Step(NamedTuple):
    op: str
    inputs: tuple[Value, ...]
    shape: Shape
    attrs: Mapping[str, Any]


class Network:
    """Each method adds one layer. The first step is the input, and the last is the output."""

    def __init__(self, name: str, shape: Shape) -> None:
        self.name = name
        self.steps: list[Step] = []
        self.input = self._add("input", (), shape)

    def _add(self, op: str, inputs: Sequence[Value], shape: Sequence[int], **attrs: Any) -> Value:
        self.steps.append(Step(op, tuple(inputs), tuple(shape), attrs))
        return Value(len(self.steps) - 1, tuple(shape))

    def run(self, x: Any, functions: Mapping[str, Callable[..., Any]], holder: object) -> Any:
        """Run the steps by a framework's functions. `holder` has each weight and LSTM as stepN."""
        last_uses = {value.step: n for n, step in enumerate(self.steps) for value in step.inputs}
        results = {0: x}
        for index, step in enumerate(self.steps[1:], 1):
            inputs = [results[value.step] for value in step.inputs]
            if step.op in functions:
                results[index] = functions[step.op](step, *inputs)
            else:
                held = getattr(holder, f"step{index}")
                results[index] = held(*inputs)[0] if inputs else held
            for value in step.inputs:  # free each tensor when a model's own code would
                if last_uses[value.step] == index:
                    results.pop(value.step, None)
        return results[len(self.steps) - 1]

    def weight(self, *shape: int, fill: float = 0.5) -> Value:
        """Add a weight of equal values. No two have the same, so no runtime can merge them."""
        return self._add("weight", (), shape, fill=fill * (1 - len(self.steps) / 4096))

    def conv(
        self, x: Value, channels: int, kernel: int | Shape = 1, stride: int = 1, groups: int = 1
    ) -> Value:
        """Add a convolution. An odd kernel is padded, and an even one cuts out patches."""
        batch, before, *sizes = x.shape
        sides = (kernel,) * len(sizes) if isinstance(kernel, int) else kernel
        pads = tuple(side // 2 * (side % 2) for side in sides)
        after = [(n + 2 * p - k) // stride + 1 for n, p, k in zip(sizes, pads, sides, strict=True)]
        depth = before // groups
        weight = self.weight(channels, depth, *sides, fill=1 / (depth * prod(sides)))
        inputs, shape = (x, weight, self.weight(channels)), (batch, channels, *after)
        return self._add("conv", inputs, shape, stride=stride, pads=pads, groups=groups)

    def deconv(self, x: Value, channels: int, kernel: int) -> Value:
        """Add a transposed convolution that doubles each side."""
        batch, before, height, width = x.shape
        weight = self.weight(before, channels, kernel, kernel, fill=1 / (before * kernel))
        inputs, shape = (x, weight, self.weight(channels)), (batch, channels, 2 * height, 2 * width)
        return self._add("deconv", inputs, shape, pad=kernel // 2 - 1)

    def linear(self, x: Value, width: int) -> Value:
        weight = self.weight(x.shape[-1], width, fill=1 / x.shape[-1])
        return self._add("linear", (x, weight, self.weight(width)), (*x.shape[:-1], width))

    def matmul(self, a: Value, b: Value) -> Value:
        return self._add("matmul", (a, b), (*a.shape[:-1], b.shape[-1]))

    def attention(self, query: Value, key: Value, value: Value) -> Value:
        return self._add("attention", (query, key, value), (*query.shape[:-1], value.shape[-1]))

    def lstm(self, x: Value, width: int) -> Value:
        """Add an LSTM over steps x batch x features."""
        return self._add("lstm", (x,), (*x.shape[:2], width))

    def norm(self, x: Value, op: str) -> Value:
        """Add a "batch_norm", a "group_norm" with one group, or a "layer_norm" of the last axis."""
        channels = x.shape[-1 if op == "layer_norm" else 1]
        weights = [self.weight(channels) for _ in range(4 if op == "batch_norm" else 2)]
        return self._add(op, (x, *weights), x.shape)

    def apply(self, x: Value, function: str) -> Value:
        """Add an activation, "square" or "sqrt"."""
        return self._add(function, (x,), x.shape)

    def softmax(self, x: Value, axis: int = -1) -> Value:
        return self._add("softmax", (x,), x.shape, axis=axis)

    def binary(self, op: str, a: Value, b: Value) -> Value:
        """Add "add", "sub", "mul" or "div". `b` is broadcast to the shape of `a`."""
        return self._add(op, (a, b), a.shape)

    def pool(self, x: Value, op: str, kernel: int, stride: int) -> Value:
        """Add a "max_pool" or an "average_pool"."""
        pad = kernel // 2 * (kernel % 2)
        sizes = [(size + 2 * pad - kernel) // stride + 1 for size in x.shape[2:]]
        return self._add(op, (x,), (*x.shape[:2], *sizes), kernel=kernel, stride=stride, pad=pad)

    def global_pool(self, x: Value) -> Value:
        return self._add("global_pool", (x,), (*x.shape[:2], *[1] * len(x.shape[2:])))

    def reduce(self, x: Value, op: str, *axes: int) -> Value:
        """Add a "mean" or an "l2_norm"."""
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        return self._add(op, (x,), shape, axes=axes)

    def resize(self, x: Value, mode: str) -> Value:
        """Double each side, by "nearest" or "linear"."""
        return self._add("resize", (x,), (*x.shape[:2], *(2 * n for n in x.shape[2:])), mode=mode)

    def pad(self, x: Value) -> Value:
        """Add a row and a column of zeros."""
        return self._add("pad", (x,), (*x.shape[:2], *(size + 1 for size in x.shape[2:])))

    def reshape(self, x: Value, *shape: int) -> Value:
        rest = prod(x.shape) // abs(prod(shape))
        return self._add("reshape", (x,), [rest if size < 0 else size for size in shape])

    def transpose(self, x: Value, *order: int) -> Value:
        return self._add("transpose", (x,), [x.shape[axis] for axis in order], order=order)

    def concat(self, parts: Sequence[Value], axis: int = 1) -> Value:
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return self._add("concat", parts, shape, axis=axis)

    def slice(self, x: Value, axis: int, start: int, end: int) -> Value:
        shape = list(x.shape)
        shape[axis] = end - start
        return self._add("slice", (x,), shape, axis=axis, start=start, end=end)

    def split(self, x: Value, axis: int, count: int) -> list[Value]:
        shape = list(x.shape)
        shape[axis] //= count
        parts = self._add("split", (x,), shape, axis=axis, count=count)
        return [self._add("part", (parts,), shape, number=number) for number in range(count)]
