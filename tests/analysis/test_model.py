"""A report's operators hold the graph: each input leads to the operator that produced it."""

from itertools import pairwise

import pytest

import layerscope
from tests.models import products
from tests.readers.onnx.build import BOOL, INT64, counted, graph, ints, model, node


def edges(counts):
    producers = {name: op.op for op in counts.operators for name in op.outputs}
    producers |= {port.name: "input" for port in counts.inputs}
    found = {(producers.get(name), op.op) for op in counts.operators for name in op.inputs}
    return found | {(producers[port.name], "output") for port in counts.outputs}


def test_a_saved_report_names_tensors_and_types(tmp_path):
    layerscope.summary(products(tmp_path / "m.onnx")).save(tmp_path / "r.json")
    operators = layerscope.load(tmp_path / "r.json").models[0].operators
    assert [(op.inputs, op.outputs, op.dtype) for op in operators] == [
        (("x", "w0"), ("t0",), "float32"),
        (("t0", "w1"), ("y",), "float32"),
    ]


def test_edges_pass_through_loops_and_sequences():
    body = graph(
        [node("Identity", ["go"], ["on"]), node("Sin", ["s"], ["o"])],
        {"i": (INT64, []), "go": (BOOL, []), "s": [4]},
        ["on", "o"],
    )
    nodes = [
        node("Relu", ["x"], ["r"]),
        node("Loop", ["n", "", "r"], ["looped"], body=body),
        node("SequenceConstruct", ["looped"], ["list"]),
        node("SequenceAt", ["list", "first"], ["y"]),
    ]
    net = model(nodes, {"x": [4]}, weights={"n": ints(5)[0], "first": ints(0)[0]})
    assert edges(counted(net)) >= {("Relu", "Sin"), ("Sin", "Loop"), ("Loop", "SequenceAt")}


def test_edges_pass_through_writes_to_a_view():
    torch = pytest.importorskip("torch")

    class Net(torch.nn.Module):
        def forward(self, x):
            y = x.sin()
            y[0].relu_()
            return y.cos()

    chain = ["input", "aten.sin", "aten.select", "aten.relu_", "aten.cos", "output"]
    assert edges(counted(Net(), (2, 4))) == set(pairwise(chain))
