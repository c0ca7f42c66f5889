"""Tests the graph's groups and layout, and the two exports, without a browser."""

import json
import random
from dataclasses import replace
from itertools import combinations

import onnx
import pytest
from onnx import parser

import layerscope
from layerscope._render.html.layout import lay_out
from layerscope._render.html.trees import build_trees
from tests.models import products
from tests.render import reports

HOSTILE = ["<b>a/b", "two\nlines\\", '"quoted"']


def summary_of(path, text, names=()):
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}')
    for node, name in zip(model.graph.node, names, strict=False):
        node.name = name
    onnx.save(model, path / "m.onnx")
    return layerscope.summary(path / "m.onnx")


def saved(report, path):
    report.save(path)
    return json.loads(path.read_bytes())


def edges_of(tree, group):
    labels = [n.get("label") or tree.columns["label"][n["row"]] for n in group["nodes"]]
    return [(labels[source], labels[target], shape) for source, target, shape in group["edges"]]


def test_a_block_has_its_shortcut_and_its_shapes():
    tree = build_trees(reports.profiled())[0]
    groups = tree.graph["groups"]
    stage = next(
        n for n in groups[0]["nodes"] if tree.columns["label"][n.get("row", 0)] == "stage1"
    )
    assert edges_of(tree, groups[stage["inner"]]) == [
        ("from stem.mish (Mul)", "down", "1x16x256x256"),
        ("down", "squeeze", "1x32x128x128"),
        ("down", "Add", "1x32x128x128"),
        ("squeeze", "expand", "1x16x128x128"),
        ("expand", "Add", "1x32x128x128"),
        ("Add", "to stage2.down.conv", "1x32x128x128"),
    ]


def test_a_layer_that_runs_twice_makes_no_cycle(tmp_path):
    text = "g (float[2] x) => (float[2] y) { a = Relu(x) b = Tanh(a) y = Relu(b) }"
    tree = build_trees(summary_of(tmp_path, text, ["/act/Relu", "/mid/Tanh", "/act/Relu_1"]))[0]
    steps = [edge[:2] for edge in edges_of(tree, tree.graph["groups"][0])]
    assert steps == [("x", "act"), ("act", "mid"), ("mid", "act"), ("act", "y")]


def test_a_product_between_quantisers_is_int8(tmp_path):
    text = """g (float[2,2] x) => (float[2,2] y)
    <float s = {0.1}, uint8 z = {0}, int8[2,2] w = {1,2,3,4}> {
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) v = DequantizeLinear(w, s)
        m = MatMul(d, v) y = MatMul(m, m) }"""
    columns = build_trees(summary_of(tmp_path, text))[0].columns
    found = [p for p, t in zip(columns["precision"], columns["type"], strict=True) if t == "MatMul"]
    assert found == ["int8", "float32"]


@pytest.mark.parametrize("density", [0.02, 0.1, 0.9])
def test_no_two_nodes_overlap_and_edges_lead_down(density):
    generator = random.Random(0)
    for count in (1, 2, 9, 30):
        links = tuple(
            link for link in combinations(range(count), 2) if generator.random() < density
        )
        nodes, bends = lay_out(count, links)
        assert all(a[1] != b[1] or abs(a[0] - b[0]) > 0.95 for a, b in combinations(nodes, 2))
        for (source, target), points in zip(links, bends, strict=True):
            rows = [row for _, row in (nodes[source], *points, nodes[target])]
            assert not points or rows == list(range(rows[0], rows[-1] + 1))


def test_a_trace_holds_each_kernel_once_and_its_events_nest(tmp_path):
    run = reports.profiled().runs[0]
    events = saved(reports.profiled(), tmp_path / "x.trace.json")["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    kernels = [event for event in spans if event["cat"] == "kernel"]
    assert [event["name"] for event in kernels] == [kernel.name for kernel in run.kernels]
    assert sum(event["dur"] for event in kernels) == pytest.approx(run.kernel_sum_us, abs=0.001)
    stem = sum(k.time_us for k in run.kernels if k.layers and k.layers[0].startswith("stem."))
    assert sum(e["dur"] for e in spans if e["name"] == "stem") == pytest.approx(stem, abs=0.01)
    ends = []
    for event in spans:
        start, end = round(event["ts"] * 1000), round((event["ts"] + event["dur"]) * 1000)
        ends = [other for other in ends if other > start]
        assert all(end <= other for other in ends)
        ends.append(end)


def test_model_explorer_gets_every_operator_and_edge(tmp_path):
    model = reports.profiled().models[0]
    [graph] = saved(reports.profiled(), tmp_path / "x.graph.json")["graphs"]
    nodes = {node["id"]: node for node in graph["nodes"]}
    assert len(nodes) == len(model.operators) + 2
    [concat] = [node for node in nodes.values() if node["label"] == "Concat"]
    sources = [nodes[edge["sourceNodeId"]]["namespace"] for edge in concat["incomingEdges"]]
    assert sources == ["stage3", "spp/pool5", "spp/pool9", "spp/pool13"]


def test_names_stay_text_in_both_exports(tmp_path):
    report = layerscope.summary(products(tmp_path / "m.onnx", HOSTILE))
    [graph] = saved(report, tmp_path / "x.graph.json")["graphs"]
    names = [a["value"] for node in graph["nodes"] for a in node["attrs"] if a["key"] == "name"]
    assert names == ["<b>a/b", "two\\nlines\\", '"quoted"']
    assert not any(node["namespace"].endswith("\\") for node in graph["nodes"])
    run = reports.profiled().runs[0]
    run = replace(run, kernels=(replace(run.kernels[0], name=HOSTILE[0], layers=()),))
    events = saved(replace(report, runs=(run,)), tmp_path / "x.trace.json")["traceEvents"]
    assert events[-1]["name"] == HOSTILE[0]


@pytest.mark.parametrize(("name", "message"), [("graph", "no graph"), ("trace", "no times")])
def test_an_export_that_would_be_empty_is_refused(tmp_path, name, message):
    with pytest.raises(layerscope.LayerscopeError, match=message):
        layerscope.load(reports.RELEASED / "summary.json").save(tmp_path / f"x.{name}.json")
    assert not list(tmp_path.iterdir())
