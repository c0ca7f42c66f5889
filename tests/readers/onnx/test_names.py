"""Rows for files that carry no module paths."""

from tests.readers.onnx.build import counted, floats, model, node, read


def chain(*names):
    values = ["x", *[f"v{n}" for n in range(len(names) - 1)], "y"]
    nodes = [node("Relu", [values[n]], [values[n + 1]], name) for n, name in enumerate(names)]
    return model(nodes, {"x": [4]})


def parents(net):
    return {layer.path: layer.parent for layer in counted(net).layers[1:]}


def test_slashes_nest_and_dots_do_not():
    assert parents(chain("net/block.1/Relu", "net/out", "conv2d_0.tmp_0", "卷积")) == {
        "net": "",
        "net/block.1": "net",
        "net/block.1/Relu": "net/block.1",
        "net/out": "net",
        "conv2d_0.tmp_0": "",
        "卷积": "",
    }


def test_unnamed_and_repeated_names_get_rows_of_their_own():
    assert list(parents(chain("", "relu", "relu"))) == ["v0", "relu", "relu#2"]


def test_endless_nesting_stays_one_row():
    name = "a/" * 500 + "b." * 500
    assert parents(chain(name)) == {name: ""}


def test_a_node_added_by_another_tool_keeps_its_name_among_modules():
    assert list(parents(chain("/body/body.0/Relu", "Fused_0"))) == ["body", "body.0", "Fused_0"]


def test_quantising_an_input_belongs_to_the_layer_that_reads_it():
    nodes = [
        node("Relu", ["x"], ["r"], "/act/Relu"),
        node("DynamicQuantizeLinear", ["r"], ["q", "s", "z"], "/act/Relu_output_0_QuantizeLinear"),
        node("MatMulInteger", ["q", "w", "z"], ["y"], "/fc/MatMul_quant"),
    ]
    net = model(nodes, {"x": [1, 4]}, weights={"w": floats(4, 2).astype("int8")})
    assert [op.path for op in read(net).ops] == ["act", "fc", "fc"]


def test_a_view_names_the_owner_of_its_storage():
    nodes = [
        node("MatMul", ["x", "w"], ["t"], "fc"),
        node("Flatten", ["t"], ["f"]),
        node("Identity", ["f"], ["y"]),
    ]
    result = read(model(nodes, {"x": [1, 4]}, weights={"w": floats(4, 2)}))
    assert [op.outputs[0].base for op in result.ops] == [None, "t", "t"]
    assert [(weight.name, weight.path) for weight in result.weights] == [("w", "fc")]
