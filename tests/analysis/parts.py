"""Logs and graphs for the tests of advice, written from a few figures."""

import numpy as np
from onnx import helper

from tests.models import save_model

RKNN2_HEADER = (
    "ID OpType DataType Target InputShape OutputShape Cycles(DDR/NPU/Total) Time(us) "
    "MacUsage(%) WorkLoad(0/1/2) RW(KB) FullName"
)


def rknn1_log(path, rows, cut=False):
    """Each row is (name, operator, microseconds)."""
    lines = ["Layer ID Name Operator Uid Time(us)"]
    lines += [f"{n} {name}_{n}_2 {op} {n} {us}" for n, (name, op, us) in enumerate(rows)]
    if not cut:
        lines += [f"Total Time(us): {sum(us for *_, us in rows)}", "FPS: 1.00"]
    path.write_text("\n".join(lines) + "\n")
    return path


def row(op, us, inputs=((1, 32, 8, 8),), output=(1, 32, 8, 8), **more):
    return {"op": op, "us": us, "inputs": inputs, "output": output, **more}


def conv_row(us, before=32, after=32, side=8, op="ConvRelu", **more):
    inputs = ((1, before, side, side), (after, before, 3, 3))
    return row(op, us, inputs, (1, after, side, side), **more)


def rknn2_log(path, rows, dtype="INT8"):
    def shapes(*many):
        return ",".join(f"({','.join(map(str, shape))})" for shape in many)

    rows = [row("InputOperator", 0, unit="CPU"), *rows, row("OutputOperator", 0, unit="CPU")]
    lines = [RKNN2_HEADER]
    for number, one in enumerate(rows, 1):
        ddr, npu = one.get("cycles", (0, 0))
        lines.append(
            f"{number} {one['op']} {dtype} {one.get('unit', 'NPU')} {shapes(*one['inputs'])} "
            f"{shapes(one['output'])} {ddr}/{npu}/{max(ddr, npu)} {one['us']} "
            f"{one.get('usage', '')} 100.0%/0.0%/0.0% 10 "
            f"{one['op']}:{one.get('name', f'row{number}')}"
        )
    lines.append(f"Total Operator Elapsed Per Frame Time(us): {sum(one['us'] for one in rows)}")
    path.write_text("\n".join(lines) + "\n")
    return path


def ncnn_log(path, rows):
    """Each row is (type, name, milliseconds)."""
    path.write_text("".join(f"{op:<24} {name:<30} {ms:8.2f}ms    |\n" for op, name, ms in rows))
    return path


class Net:
    """Each method adds one node, named like its result, and returns that name."""

    def __init__(self, shape):
        self.shape, self.nodes, self.weights = shape, [], {}

    def node(self, op, *inputs, name=None, **attributes):
        name = name or f"{op}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [f"{name}.out"], name=name, **attributes))
        return f"{name}.out"

    def constant(self, array):
        name = f"constant{len(self.weights)}"
        self.weights[name] = np.asarray(array)
        return name

    def conv(self, x, before, after, name=None):
        weight = self.constant(np.full((after, before, 3, 3), 0.01, np.float32))
        return self.node("Conv", x, weight, name=name, pads=[1] * 4)

    def pool(self, x, side):
        return self.node("MaxPool", x, kernel_shape=[side] * 2, pads=[side // 2] * 4)

    def save(self, path):
        outputs = {self.nodes[-1].output[0]: [None] * 4}
        return save_model(path, self.nodes, {"x": self.shape}, outputs, self.weights)


def conv_chain(path, widths, side=8):
    """Convolutions c0, c1, ... of 3x3 between these widths, each with its ReLU."""
    net, x = Net([1, widths[0], side, side]), "x"
    for place in range(len(widths) - 1):
        x = net.node("Relu", net.conv(x, *widths[place : place + 2], name=f"c{place}"))
    return net.save(path)


def rules(report):
    return [finding.rule for finding in report.findings]
