import numpy as np
import pytest
from onnx import AttributeProto, helper

from layerscope import LayerscopeError
from tests.readers.onnx.build import (
    BOOL,
    INT64,
    assert_shapes_are_real,
    counted,
    floats,
    graph,
    ints,
    model,
    node,
    read,
)

X, W, PRODUCT = {"x": [4, 16]}, {"w": floats(16, 16)}, 4 * 16 * 16
TRUE = np.array(True)


def products(count, weights=None):
    names = ["x", *[f"b{count}_{n}" for n in range(count)]]
    nodes = [node("MatMul", [names[n], "w"], [names[n + 1]]) for n in range(count)]
    return graph(nodes, {}, {names[-1]: [4, 16]}, weights)


def branching(before=(), inputs=None, weights=None):
    choice = node("If", ["c"], ["y"], "choice", then_branch=products(1), else_branch=products(3))
    return model([*before, choice], X | (inputs or {}), weights=W | (weights or {}))


def test_an_open_choice_takes_the_costlier_branch_and_says_so():
    result = counted(branching(inputs={"c": (BOOL, [])}))
    assert (result.totals.macs, result.totals.params) == (3 * PRODUCT, 256)
    assert "else branch" in result.notes[0] and "assumed" in result.notes[0]


def test_a_choice_follows_the_data_given():
    result = counted(branching(inputs={"c": (BOOL, [])}), {"c": TRUE})
    assert result.totals.macs == PRODUCT
    assert "then branch" in result.notes[0]


def test_a_choice_computed_from_real_data_is_found_by_running():
    before = [node("ReduceSum", ["x"], ["s"], keepdims=0), node("Greater", ["s", "z"], ["c"])]
    net = branching(before, weights={"z": np.float32(0)})
    assert counted(net, np.ones((4, 16), np.float32)).totals.macs == PRODUCT


def test_a_choice_made_by_shapes_is_exact():
    before = [node("Size", ["x"], ["n"]), node("Equal", ["n", "k"], ["c"])]
    net = branching(before, weights={"k": np.int64(64)})
    assert counted(net).totals.macs == PRODUCT
    assert_shapes_are_real(net)


def test_a_branch_that_is_not_taken_keeps_its_weights():
    choice = node("If", ["c"], ["y"], then_branch=products(1, W), else_branch=products(2, W))
    totals = counted(model([choice], X, weights={"c": TRUE})).totals
    assert (totals.macs, totals.params) == (PRODUCT, 512)


def looping(nodes, limit, outputs=("y",), inputs=None, weights=None, scanned=()):
    """The body reads the trip `i` and the state `s`; it gives the condition `d` and state `o`."""
    if not any("d" in one.output for one in nodes):
        nodes = [*nodes, node("Identity", ["c"], ["d"])]
    ports = {"i": (INT64, []), "c": (BOOL, []), "s": None}
    body = graph(nodes, ports, {"d": (BOOL, []), "o": None} | dict.fromkeys(scanned))
    stored = W | {"t": TRUE} | (weights or {}) | ({"n": np.int64(limit)} if limit != "" else {})
    loop = node(
        "Loop", ["n" if "n" in stored | (inputs or {}) else "", "t", "x"], outputs, body=body
    )
    return model([loop], X | (inputs or {}), outputs, stored)


STEP = node("MatMul", ["s", "w"], ["o"], "step")


@pytest.mark.parametrize("trips", [0, 1, 10, 10**9])
def test_a_counted_loop(trips):
    result = counted(looping([STEP], trips))
    assert (result.totals.macs, result.totals.params) == (trips * PRODUCT, 256)
    assert f"makes {trips:,} trip" in result.notes[0]


def test_a_loop_stacks_what_each_trip_gives():
    net = looping([STEP, node("Relu", ["o"], ["r"])], 5, ("y", "all"), scanned=["r"])
    assert_shapes_are_real(net)


@pytest.mark.parametrize("limit", ["", 2**63 - 1, 100])
def test_a_loop_that_stops_by_its_counter(limit):
    net = looping([STEP, node("Less", ["i", "k"], ["d"])], limit, weights={"k": np.int64(6)})
    result = read(net)
    assert [op.repeat for op in result.ops if op.op == "MatMul"] == [7]
    assert "makes 7 trips" in result.notes[0]


def test_a_state_that_grows_is_followed_trip_by_trip():
    nodes = [node("MatMul", ["s", "w"], ["m"]), node("Concat", ["m", "x"], ["o"], axis=0)]
    net = looping(nodes, 4)
    assert counted(net).totals.macs == (1 + 2 + 3 + 4) * PRODUCT
    assert_shapes_are_real(net)


@pytest.mark.parametrize(("limit", "trips"), [("", 1), (2**63 - 1, 1), (20, 20)])
def test_a_loop_that_stops_by_its_data_states_its_assumption(limit, trips):
    nodes = [STEP, node("ReduceSum", ["o"], ["r"], keepdims=0), node("Less", ["r", "z"], ["d"])]
    result = counted(looping(nodes, limit, weights={"z": np.float32(0)}))
    assert result.totals.macs == trips * PRODUCT
    assert f"assumed to make {trips} trip" in result.notes[0]


def test_a_trip_count_that_is_an_input():
    net = looping([STEP], "", inputs={"n": (INT64, [])})
    assert "assumed to make 1 trip" in counted(net).notes[0]
    assert counted(net, {"n": np.array(12)}).totals.macs == 12 * PRODUCT


def test_a_branch_on_the_counter_is_not_charged_on_every_trip():
    choice = node("If", ["first"], ["o"], then_branch=products(3), else_branch=products(1))
    net = looping([node("Equal", ["i", "k"], ["first"]), choice], 5, weights={"k": np.int64(0)})
    assert counted(net).totals.macs == (3 + 4) * PRODUCT


def test_nested_loops_multiply():
    inner = looping([STEP], 3).graph.node[0].attribute[0].g
    for value in (*inner.input, *inner.output):
        value.name += "2"
    for one in inner.node:
        one.input[:] = [name if name == "w" else f"{name}2" for name in one.input]
        one.output[:] = [f"{name}2" for name in one.output]
    net = looping([node("Loop", ["m", "t", "s"], ["o"], body=inner)], 5, weights={"m": np.int64(3)})
    assert counted(net).totals.macs == 15 * PRODUCT


def test_a_loop_too_long_to_follow_is_uncounted(monkeypatch):
    monkeypatch.setattr("layerscope._readers.onnx.control.MAX_VISITS", 100)
    monkeypatch.setattr("layerscope._readers.onnx.observe.MAX_WEIGHT_BYTES", -1)
    result = counted(looping([node("Concat", ["s", "x"], ["o"], axis=0)], 10**6))
    assert [one.op for one in result.uncounted] == ["Loop"]
    assert result.outputs[0].shape is None


def test_an_unknown_operator_in_a_long_loop_leaves_the_rest_counted():
    result = counted(looping([STEP, node("Warp", ["o"], ["u"], domain="my.ops")], 10**6))
    assert result.totals.macs == 10**6 * PRODUCT
    assert [one.op for one in result.uncounted] == ["my.ops.Warp"]


def test_a_scan_over_stacked_weights():
    body = graph(
        [node("MatMul", ["s", "k"], ["o"]), node("Relu", ["o"], ["r"])],
        {"s": [4, 16], "k": [16, 16]},
        {"o": [4, 16], "r": [4, 16]},
    )
    settings = {"num_scan_inputs": 1, "scan_input_axes": [1], "scan_output_axes": [-1]}
    scan = node("Scan", ["x", "w"], ["y", "all"], body=body, **settings)
    net = model([scan], X, ["y", "all"], {"w": floats(16, 6, 16)})
    result = counted(net)
    assert (result.totals.macs, result.totals.params) == (6 * PRODUCT, 6 * 256)
    assert "6 trips" in result.notes[0]
    assert_shapes_are_real(net)


def test_sequences_are_followed_member_by_member():
    nodes = [
        node("SplitToSequence", ["x", "sizes"], ["parts"]),
        node("SequenceAt", ["parts", "last"], ["t"]),
        node("MatMul", ["t", "w"], ["m"]),
        node("SequenceInsert", ["parts", "m"], ["more"]),
        node("ConcatFromSequence", ["more"], ["y"], axis=0),
    ]
    net = model(nodes, X, weights=W | {"sizes": ints(1, 3), "last": np.int64(-1)})
    result = counted(net)
    assert (result.totals.macs, result.outputs[0].shape) == (3 * 256, (7, 16))
    assert result.totals.peak_activation_bytes == (4 + 3 + 7) * 16 * 4


def function(name, nodes, inputs=("a", "k"), attributes=()):
    imports = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, inputs, ["out"], nodes, imports, attributes)


def call(name, inputs, output, **attributes):
    return node(name, inputs, [output], domain="local", **attributes)


def test_functions_nest_and_take_attributes_and_optional_inputs():
    conv = node("Conv", ["a", "k", "bias"], ["out"], "conv")
    conv.attribute.append(helper.make_attribute_ref("strides", AttributeProto.INTS))
    inner = function("Layer", [conv], ("a", "k", "bias"), ["strides"])
    both = [call("Layer", ["a", "k"], "t", strides=[2]), call("Layer", ["t", "k"], "out")]
    net = model(
        [call("Block", ["x", "w"], "h"), call("Block", ["h", "w"], "y")],
        {"x": [1, 3, 16]},
        weights={"w": floats(3, 3, 1)},
        functions=[inner, function("Block", both)],
    )
    result = read(net)
    assert len({op.name for op in result.ops}) == 4
    assert (counted(net).totals.macs, counted(net).totals.params) == ((8 + 8 + 4 + 4) * 9, 9)
    assert_shapes_are_real(net)


def test_a_function_that_calls_itself_is_refused():
    again = function("F", [call("F", ["a", "k"], "out")])
    with pytest.raises(LayerscopeError, match="cycle"):
        counted(model([call("F", ["x", "w"], "y")], X, weights=W, functions=[again]))


def test_functions_that_expand_beyond_the_limit_are_refused():
    functions = [function("F0", [node("MatMul", ["a", "k"], ["out"])])]
    for n in range(40):
        twice = [call(f"F{n}", ["a", "k"], "t"), call(f"F{n}", ["t", "k"], "out")]
        functions.append(function(f"F{n + 1}", twice))
    with pytest.raises(LayerscopeError, match="more than 1,000,000 operators"):
        counted(model([call("F40", ["x", "w"], "y")], X, weights=W, functions=functions))


def test_a_branch_that_returns_nothing_is_not_assumed_over_one_that_returns_rows():
    """As a detector's guard for an empty list of boxes does, in front of its second stage."""
    nothing = graph([node("Identity", ["none"], ["a"])], {}, ["a"], {"none": floats(0, 8)})
    rows = graph([node("Identity", ["x"], ["b"])], {}, ["b"])
    nodes = [
        node("If", ["empty"], ["kept"], then_branch=nothing, else_branch=rows),
        node("MatMul", ["kept", "w"], ["y"]),
    ]
    net = model(nodes, {"x": [5, 8], "empty": (BOOL, [])}, weights={"w": floats(8, 3)})
    assert counted(net).totals.macs == 5 * 8 * 3
