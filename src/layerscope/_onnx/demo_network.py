"""Builds a small network in the style of YOLOv4, as an exporter would write it."""

from itertools import pairwise

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from layerscope._request import Array

SIDE = 256
WIDTHS = (16, 32, 64, 128)
SPP_KERNELS = (5, 9, 13)
RECTANGLES = 6
PREDICTIONS = 3 * (5 + 20)  # three anchors, each with a box, a score and twenty classes


class _Builder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []
        self._random = np.random.default_rng(0)

    def node(self, path: str, op: str, inputs: list[str], **attributes: object) -> str:
        name = f"/{path.replace('.', '/')}/{op}"
        node = helper.make_node(op, inputs, [f"{name}_output_0"], name=name)
        node.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
        self.nodes.append(node)
        return str(node.output[0])

    def weight(self, name: str, values: Array) -> str:
        self.weights.append(numpy_helper.from_array(values.astype(np.float32), name))
        return name

    def conv(self, path: str, x: str, shape: tuple[int, int, int], stride: int = 1) -> str:
        """Add a convolution. `shape` is (input channels, output channels, kernel side)."""
        inputs, outputs, side = shape
        scale = (2 / (inputs * side * side)) ** 0.5
        values = self._random.normal(0, scale, (outputs, inputs, side, side))
        return self.node(
            path,
            "Conv",
            [x, self.weight(f"{path}.weight", values)],
            kernel_shape=[side, side],
            strides=[stride, stride],
            pads=[side // 2] * 4,
        )

    def unit(self, path: str, x: str, shape: tuple[int, int, int], stride: int = 1) -> str:
        """Add a convolution, a BatchNorm and a Mish."""
        centres = {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}
        statistics = [
            self.weight(f"{path}.bn.{name}", centre + self._random.uniform(-0.1, 0.1, shape[1]))
            for name, centre in centres.items()
        ]
        x = self.conv(f"{path}.conv", x, shape, stride)
        x = self.node(f"{path}.bn", "BatchNormalization", [x, *statistics])
        soft = self.node(f"{path}.mish", "Softplus", [x])
        return self.node(f"{path}.mish", "Mul", [x, self.node(f"{path}.mish", "Tanh", [soft])])

    def stage(self, path: str, x: str, inputs: int, width: int) -> str:
        x = self.unit(f"{path}.down", x, (inputs, width, 3), stride=2)
        y = self.unit(f"{path}.squeeze", x, (width, width // 2, 1))
        y = self.unit(f"{path}.expand", y, (width // 2, width, 3))
        return self.node(path, "Add", [x, y])

    def spp(self, path: str, x: str) -> str:
        pools = [
            self.node(f"{path}.pool{k}", "MaxPool", [x], kernel_shape=[k, k], pads=[k // 2] * 4)
            for k in SPP_KERNELS
        ]
        return self.node(path, "Concat", [x, *pools], axis=1)


def demo_images(count: int, side: int) -> Array:
    """Draw pictures of a few coloured rectangles, as samples for the network."""
    random = np.random.default_rng(0)
    images = np.zeros((count, 3, side, side), np.float32)
    for image in images:
        image[:] = random.random((3, 1, 1))
        for _ in range(RECTANGLES):
            (top, bottom), (left, right) = np.sort(random.integers(0, side, (2, 2)))
            image[:, top:bottom, left:right] = random.random((3, 1, 1))
    return images


def demo_network(side: int = SIDE) -> onnx.ModelProto:
    build = _Builder()
    x = build.unit("stem", "image", (3, WIDTHS[0], 3))
    for number, (inputs, width) in enumerate(pairwise(WIDTHS), 1):
        x = build.stage(f"stage{number}", x, inputs, width)
    x = build.spp("spp", x)
    x = build.unit("neck", x, ((len(SPP_KERNELS) + 1) * WIDTHS[-1], WIDTHS[-1], 1))
    build.conv("head", x, (WIDTHS[-1], PREDICTIONS, 1))
    build.nodes[-1].output[0] = "boxes"
    grid = side >> (len(WIDTHS) - 1)
    graph = helper.make_graph(
        build.nodes,
        "yolo-demo",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, side, side])],
        [helper.make_tensor_value_info("boxes", TensorProto.FLOAT, [1, PREDICTIONS, grid, grid])],
        build.weights,
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
