"""Each rule on the forms that exporters write, and on near misses. ONNX Runtime is the oracle."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from tests.optimizer.graphs import (
    ANY_IMAGE,
    IMAGE,
    batchnorm,
    ints,
    model,
    node,
    normal,
    number,
    session,
)


def program(text, opset=17, weights=None, inputs=IMAGE, outputs=ANY_IMAGE):
    """From "t=Tanh x; y=Mul x t". A number stands for a Constant node."""
    nodes = []
    for line in text.split(";"):
        result, call = line.strip().split("=")
        op, *operands = call.split()
        for word in operands:
            if word[0].isdigit() and not any(word in one.output for one in nodes):
                value = onnx.numpy_helper.from_array(number(float(word)))
                nodes.append(node("Constant", [], [word], value=value))
        extra = (
            {"axes": [-1]}
            if op == "ReduceMean"
            else {"alpha": 1 / 6}
            if op == "HardSigmoid"
            else {}
        )
        nodes.append(node(op, operands, [result], **extra))
    return model(nodes, inputs, outputs, weights, opset=opset)


MISHES = {
    "operator": ("y=Mish x", 18),
    "traced": ("s=Softplus x; t=Tanh s; y=Mul x t", 9),
    "swapped": ("s=Softplus x; t=Tanh s; y=Mul t x", 17),
    "threshold": ("s=Softplus x; g=Greater x 20; w=Where g x s; t=Tanh w; y=Mul x t", 18),
    "beta of one": ("m=Mul x 1; s=Softplus m; d=Div s 1; t=Tanh d; y=Mul x t", 13),
    "logarithm": ("e=Exp x; a=Add 1 e; s=Log a; t=Tanh s; y=Mul x t", 11),
}
ERF_GELU = "d=Div x 1.4142135; e=Erf d; a=Add e 1; m=Mul x a; y=Mul m 0.5"
TANH_GELU = (
    "h=Mul x 0.5; p=Pow x 3; c=Mul p 0.044715; s=Add x c; m=Mul s 0.7978846; t=Tanh m;"
    "a=Add t 1; y=Mul h a"
)
CLIPPED_HARDSWISH = "a=Add x 3; c=Clip a 0 6; m=Mul x c; y=Div m 6"


@pytest.mark.parametrize("form", MISHES)
def test_mish_goes_through_sigmoid(form, made):
    ops = made(program(*MISHES[form]), "mish-sigmoid")
    assert sorted(ops) == ["Div", "Mul", "Mul", "Sigmoid", "Sub", "Sub"]


def test_mish_holds_at_the_extremes(made, tmp_path):
    made(program("y=Mish x", 18, inputs={"x": [7]}, outputs={"y": [7]}), "mish-sigmoid")
    x = np.array([-1e4, -30, -5, 0, 5, 30, 1e4])
    (y,) = session(tmp_path / "out.onnx").run(None, {"x": x.astype(np.float32)})
    np.testing.assert_allclose(y, x * np.tanh(np.logaddexp(0, x)), rtol=1e-5, atol=2e-3)


@pytest.mark.parametrize(
    "text",
    [
        "r=Relu x; s=Softplus r; t=Tanh s; y=Mul x t",
        "m=Mul x 2; s=Softplus m; t=Tanh s; y=Mul x t",
        "s=Softplus x; g=Greater x 1; w=Where g x s; t=Tanh w; y=Mul x t",
    ],
)
def test_what_only_looks_like_mish_is_left(text, made):
    assert made(program(text), "mish-sigmoid") is None


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("mish", MISHES["threshold"][0]),
        ("silu", "s=Sigmoid x; y=Mul x s"),
        ("gelu", ERF_GELU),
        ("gelu", TANH_GELU),
        ("hardswish", CLIPPED_HARDSWISH),
        ("hardswish", "h=HardSigmoid x; y=Mul h x"),
        ("leakyrelu", "y=LeakyRelu x"),
    ],
)
def test_replacing_leaves_only_the_new_function(name, text, made):
    assert made(program(text), f"{name}=relu", same=False) == ["Relu"]


def test_a_gate_on_another_tensor_is_no_silu(made):
    assert made(program("r=Relu x; s=Sigmoid r; y=Mul x s"), "silu=relu") is None


@pytest.mark.parametrize("text", [ERF_GELU, TANH_GELU])
def test_gelu_is_fused_in_a_newer_opset(text, made):
    assert made(program(text), "fuse-gelu") == ["Gelu"]


@pytest.mark.parametrize(("opset", "ops"), [(11, ["HardSigmoid", "Mul"]), (14, ["HardSwish"])])
def test_hardswish_is_fused(opset, ops, made):
    assert made(program(CLIPPED_HARDSWISH, opset), "fuse-hardswish") == ops


def test_layernorm_is_fused_with_its_epsilon(made, tmp_path):
    text = (
        "m=ReduceMean x; c=Sub x m; p=Pow c 2; v=ReduceMean p; e=Add v 1e-12; r=Sqrt e;"
        "n=Div c r; s=Mul n g; y=Add s b"
    )
    proto = program(text, 13, {"g": normal(8), "b": normal(8, seed=2)})
    assert made(proto, "fuse-layernorm") == ["LayerNormalization"]
    (fused,) = onnx.load(tmp_path / "out.onnx").graph.node
    assert helper.get_node_attr_value(fused, "epsilon") == np.float32(1e-12)


def pyramid(sizes, **changes):
    pools = [
        node(
            "MaxPool", ["x"], [f"p{k}"], **{"kernel_shape": [k, k], "pads": [k // 2] * 4, **changes}
        )
        for k in sizes
    ]
    join = node("Concat", [pool.output[0] for pool in pools], ["y"], axis=1)
    return model([*pools, join], {"x": [1, 2, 20, 17]})


@pytest.mark.parametrize(
    ("sizes", "chain"), [((5, 9, 13), [5, 5, 5]), ((13, 5, 9), [5, 5, 5]), ((3, 9), [3, 7])]
)
def test_pools_are_cascaded(sizes, chain, made, tmp_path):
    made(pyramid(sizes), "spp-cascade")
    pools = onnx.load(tmp_path / "out.onnx").graph.node[:-1]
    assert [helper.get_node_attr_value(pool, "kernel_shape")[0] for pool in pools] == chain
    assert [pool.input[0] for pool in pools] == ["x", *(pool.output[0] for pool in pools[:-1])]


def test_strided_pools_are_left(made):
    assert made(pyramid((5, 9), strides=[2, 2]), "spp-cascade") is None


def focus(tail, corners=((0, 0), (1, 0), (0, 1), (1, 1)), chained=True, end=2**63 - 1):
    weights = {"w": normal(5, 12, 3, 3), "b": normal(5), "ends": ints(end, end), "twos": ints(2, 2)}
    weights |= {"end": ints(end), "0": ints(0), "1": ints(1), "2": ints(2), "-1": ints(-1)}
    weights |= {"axes": ints(2, 3)}
    nodes = []
    for n, (row, column) in enumerate(corners):
        weights[f"at{n}"] = ints(row, column)
        if chained:
            nodes.append(node("Slice", ["x", str(row), "end", "2", "2"], [f"r{n}"]))
            nodes.append(node("Slice", [f"r{n}", str(column), "end", "-1", "2"], [f"s{n}"]))
        else:
            nodes.append(node("Slice", ["x", f"at{n}", "ends", "axes", "twos"], [f"s{n}"]))
    nodes.append(node("Concat", [f"s{n}" for n in range(4)], ["c"], axis=1))
    return model([*nodes, tail], {"x": ["N", 3, "H", "W"]}, weights=weights)


CONVOLUTION = node("Conv", ["c", "w", "b"], ["y"], pads=[1] * 4)
IMAGES = ({"N": 1, "H": 8, "W": 8}, {"N": 2, "H": 6, "W": 12})


@pytest.mark.parametrize("chained", [True, False])
@pytest.mark.parametrize(
    "order", [((0, 0), (1, 0), (0, 1), (1, 1)), ((1, 1), (0, 1), (0, 0), (1, 0))]
)
def test_focus_becomes_one_convolution(chained, order, made):
    assert made(focus(CONVOLUTION, order, chained), "focus-conv", sizes=IMAGES) == ["Conv"]


def test_focus_with_no_convolution_gets_one(made):
    assert made(focus(node("Relu", ["c"], ["y"])), "focus-conv", sizes=IMAGES) == ["Conv", "Relu"]


def test_slices_that_crop_or_repeat_are_no_focus(made):
    assert made(focus(CONVOLUTION, end=6), "focus-conv") is None
    assert made(focus(CONVOLUTION, ((0, 0), (0, 0), (0, 1), (1, 1))), "focus-conv") is None


@pytest.mark.parametrize(
    ("op", "shapes", "attributes"),
    [
        ("Conv", [(1, 4, 8, 8), (6, 2, 3, 3), (6,)], {"group": 2}),
        ("Conv", [(1, 4, 8), (6, 4, 3)], {}),
        ("ConvTranspose", [(1, 4, 5, 5), (4, 3, 2, 2)], {"group": 2}),
        ("Gemm", [(2, 4), (6, 4), (6,)], {"transB": 1, "alpha": 2.0, "beta": 0.5}),
        ("Gemm", [(2, 4), (4, 6), (1,)], {}),
    ],
)
def test_batchnorm_folds(op, shapes, attributes, made):
    weights = {name: normal(*shape) for name, shape in zip("wk", shapes[1:], strict=False)}
    nodes = [
        node(op, ["x", *weights], ["c"], **attributes),
        node("BatchNormalization", ["c", *"gbmv"], ["y"], epsilon=0.1),
    ]
    ports = {"x": list(shapes[0])}, {"y": [None] * len(shapes[0])}
    assert made(model(nodes, *ports, weights | batchnorm(6))) == [op]


def test_padding_and_channel_scales_fold(made):
    weights = {"p": ints(0, 0, 1, 0, 0, 0, 2, 1), "w": normal(6, 4, 3, 3)}
    weights |= {"s": normal(6, 1, 1), "b": normal(1, 6, 1, 1)}
    assert made(program("z=Pad x p; c=Conv z w; m=Mul s c; y=Add m b", weights=weights)) == ["Conv"]


def test_constants_fold_and_dead_nodes_go(made):
    text = "a=Add 2 3; r=Sqrt a; dead=Exp x; i=Identity x; d=Dropout i; y=Mul d r"
    assert made(program(text)) == ["Mul"]


def test_small_constants_do_not_add_up_to_a_blow_up(made, tmp_path):
    tiles = [f"t{n}" for n in range(40)]
    text = ";".join(f"t{n}=Expand {n} size" for n in range(40)) + f"; y=Sum x {' '.join(tiles)}"
    made(program(text, 17, {"size": ints(32, 32)}, {"x": [32, 32]}, {"y": [32, 32]}))
    assert (tmp_path / "out.onnx").stat().st_size < 64_000


def test_one_name_on_two_axes_is_not_taken_for_a_square(made, tmp_path):
    ports = {"x": ["side", "side"]}, {"y": [None, None]}
    text = "s=Shape x; t=Gather s order; r=Reshape x t; y=Relu r"
    made(program(text, 17, {"order": ints(1, 0)}, *ports), same=False)
    assert session(tmp_path / "out.onnx").run(None, {"x": normal(2, 5)})[0].shape == (5, 2)


def test_shape_arithmetic_folds_around_a_free_batch(made):
    nodes = [
        node("Shape", ["x"], ["s"]),
        node("Gather", ["s", "zero"], ["n"]),
        node("Unsqueeze", ["n", "axis"], ["batch"]),
        node("Gather", ["s", "one"], ["c"]),
        node("Div", ["c", "two"], ["half"]),
        node("Cast", ["half"], ["whole"], to=TensorProto.INT64),
        node("Concat", ["batch", "two", "whole", "rest"], ["t"], axis=0),
        node("Reshape", ["x", "t"], ["y"]),
    ]
    weights = {
        "zero": np.int64(0),
        "axis": ints(0),
        "one": ints(1),
        "two": ints(2),
        "rest": ints(-1),
    }
    proto = model(nodes, {"x": ["N", 6, 4, 4]}, weights=weights)
    assert made(proto, sizes=({"N": 1}, {"N": 5})) == ["Reshape"]


@pytest.mark.parametrize(("dynamo", "opset"), [(False, 11), (True, None)])
@pytest.mark.filterwarnings("ignore")
def test_what_torch_exports_is_recognised(dynamo, opset, made, tmp_path):
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional

    class Net(torch.nn.Conv2d):
        def forward(self, x):
            parts = [x[..., i::2, j::2] for j in (0, 1) for i in (0, 1)]
            x = functional.mish(super().forward(torch.cat(parts, 1)))
            x = x * torch.tanh(functional.softplus(x))
            return torch.cat([x, *(functional.max_pool2d(x, k, 1, k // 2) for k in (5, 9, 13))], 1)

    path, example = tmp_path / "torch.onnx", (torch.zeros(1, 3, 32, 32),)
    net = Net(12, 4, 3, padding=1).eval()
    torch.onnx.export(net, example, path, dynamo=dynamo, opset_version=opset, verbose=False)
    ops = made(onnx.load(path), "focus-conv", "mish-sigmoid", "spp-cascade")
    assert not {"Slice", "Softplus", "Mish", "Tanh"} & {*ops}
    pools = [one for one in onnx.load(tmp_path / "out.onnx").graph.node if one.op_type == "MaxPool"]
    assert [helper.get_node_attr_value(pool, "kernel_shape") for pool in pools] == [[5, 5]] * 3


@pytest.mark.parametrize(
    ("grouped", "perm", "tail", "expected"),
    [
        ((0, 2, 3, 4, 6), (0, 2, 1, 3, 4), [], ["Gather"]),
        ((0, 3, 2, 4, 6), (0, 2, 1, 3, 4), [(0, 3, 1), (-3, 99, 1)], ["Gather", "Gather", "Sub"]),
        (
            (0, 2, 3, 4, 6),
            (0, 2, 1, 3, 4),
            [(0, 3, 3), (3, 6, 3)],
            ["Gather", "Slice", "Slice", "Sub"],
        ),
        ((0, 2, 3, 4, 6), (0, 2, 1, 4, 3), [], None),
        ((0, 3, 4, 2, 6), (0, 2, 1, 3, 4), [], None),
    ],
    ids=["alone", "halved", "cut along the width", "another order", "not only channels"],
)
def test_a_channel_shuffle_becomes_a_gather(made, grouped, perm, tail, expected):
    weights = {"grouped": ints(*grouped), "whole": ints(0, 6, 4, 6)}
    nodes = [
        node("Reshape", ["x", "grouped"], ["a"]),
        node("Transpose", ["a"], ["b"], perm=perm),
        node("Reshape", ["b", "whole"], ["c" if tail else "y"]),
    ]
    for place, bounds in enumerate(tail):
        names = [f"{name}{place}" for name in ("start", "end", "axis")]
        weights |= dict(zip(names, map(ints, bounds), strict=True))
        nodes.append(node("Slice", ["c", *names], [f"half{place}"]))
    nodes += [node("Sub", ["half0", "half1"], ["y"])] * bool(tail)
    proto = model(nodes, {"x": ["N", 6, 4, 6]}, ANY_IMAGE, weights)
    assert made(proto, "shuffle-gather", sizes=({"N": 1}, {"N": 3})) == expected
