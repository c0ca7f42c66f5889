"""Each kind of wrong candidate is refused, for the right reason."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from layerscope._optimizer import checks, probes
from layerscope._request import Source, parse_inputs
from tests.onnx.test_rewrites import program
from tests.optimizer.graphs import IMAGE, graph, ints, model, node, normal, saved
from tests.optimizer.traps import TRAPS


@pytest.fixture
def fault(tmp_path):
    def check(original, candidate, input=None, runtime_ops=False):
        path = saved(original, tmp_path / "a.onnx")
        given = Source(path, parse_inputs(input))
        source, _ = probes.fill_free_sizes(original.graph, given, probes.USUAL_SIZES[0])
        reference = checks.run_reference(
            path, probes.make_probes(original.graph, source), runtime_ops
        )
        reference = checks.add_branch_outputs(path, reference)
        assert checks.check_candidate(path, reference).fault is None
        return checks.check_candidate(saved(candidate, tmp_path / "b.onnx"), reference).fault

    return check


def test_a_small_error_is_refused_and_rounding_is_not(fault):
    assert "outputs differ" in fault(program("y=Mul x 3"), program("y=Mul x 3.003"))
    assert fault(program("y=Div x 3"), program("y=Mul x 0.33333334")) is None


def test_an_error_only_at_large_values(fault):
    assert "other random input" in fault(program("y=Clip x 0 6"), program("y=Relu x"))


def test_an_error_only_on_the_users_data(fault):
    pair = program("y=Clip x 0 100"), program("y=Relu x")
    assert fault(*pair) is None
    assert "your input" in fault(*pair, np.full((1, 4, 8, 8), 255, np.float32))


@pytest.mark.parametrize("target", [(1, -1, 2, 3), (-1, 128, 2, 3)])
def test_a_free_size_that_was_built_in(fault, target):
    ports = {"x": ["N", "S", 6]}, {"y": ["N", "S", 2, 3]}
    baked = model([node("Reshape", ["x", "t"], ["y"])], *ports, {"t": ints(*target)})
    assert fault(TRAPS["dynamic_reshape"](), baked)


def test_a_mask_that_was_dropped(fault):
    inputs = {"x": [1, 6], "attention_mask": [1, 6]}
    texts = ("y=Mul x attention_mask", "y=Identity x")
    assert "differ" in fault(*(program(t, inputs=inputs, outputs={"y": [1, 6]}) for t in texts))


def test_an_epsilon_that_no_random_input_misses(fault):
    guarded = program("s=Exp x; e=Add s 1e-12; y=Sqrt e")
    assert fault(guarded, program("s=Exp x; y=Sqrt s")) == "it drops an epsilon of 1e-12"


def test_random_nodes_stay_random_and_the_rest_is_still_compared(fault):
    two = program("a=RandomNormalLike x; b=RandomNormalLike x; y=Sub a b")
    assert "random" in fault(two, program("a=RandomNormalLike x; y=Sub a a"))
    assert "differ" in fault(two, program("a=RandomNormalLike x; b=RandomNormalLike x; y=Add a b"))
    assert (
        fault(two, program("i=Neg x; a=RandomNormalLike i; b=RandomNormalLike x; y=Sub a b"))
        is None
    )


def test_a_constant_that_was_written_out(fault):
    tiled, ports = TRAPS["tile_bloat"](), ({"x": [1024, 1024]}, {"y": [1024, 1024]})
    whole = model(
        [node("Add", ["x", "t"], ["y"])], *ports, {"t": np.tile(normal(4, 4), (256, 256))}
    )
    assert "grows" in fault(tiled, whole)


def test_the_interface_is_kept(fault):
    plain, labelled = program("y=Relu x"), program("y=Relu x")
    helper.set_model_props(labelled, {"labels": "a,b"})
    assert fault(labelled, plain) == "it changes the metadata"
    assert fault(TRAPS["unused_input_kept"](), plain) == "it changes the inputs"
    assert fault(plain, program("z=Relu x", outputs={"z": [None] * 4})) == "it changes the outputs"
    free = program("y=Relu x", inputs={"x": ["N", 4, 8, 8]})
    assert fault(free, plain) == "it changes the dimensions"


def test_a_runtimes_own_operator_needs_permission(fault):
    fused = model([node("QuickGelu", ["x"], ["y"], domain="com.microsoft", alpha=1.0)])
    fused.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    silu = program("s=Sigmoid x; y=Mul x s")
    assert "--runtime-ops" in fault(silu, fused)
    assert fault(silu, fused, runtime_ops=True) is None


def test_an_invalid_file_that_the_runtime_would_take(fault):
    unsorted = model([node("Relu", ["n"], ["y"]), node("Neg", ["x"], ["n"])])
    assert "not valid ONNX" in fault(program("n=Neg x; y=Relu n"), unsorted)


def test_integers_must_be_equal(fault):
    def indices(op):
        return model(
            [node(op, ["x"], ["y"])], IMAGE | {"x": [3, 4]}, {"y": (TensorProto.INT64, [1, 4])}
        )

    assert "differ" in fault(indices("ArgMax"), indices("ArgMin"))


def test_a_decoder_is_probed_with_a_cache_that_its_mask_covers():
    inputs = {
        "input_ids": (TensorProto.INT64, ["batch", "sequence"]),
        "attention_mask": (TensorProto.INT64, ["batch", "total"]),
        "past_key_values.0.key": ["batch", 2, "past", 4],
    }
    graph = model([], inputs).graph
    source, _ = probes.fill_free_sizes(graph, Source(None), probes.USUAL_SIZES[0])
    shapes = [[a.shape for a in p.choices[0].values()] for p in probes.make_probes(graph, source)]
    assert all(mask[1] == tokens[1] + cache[2] for tokens, mask, cache in shapes)
    assert any(cache[2] for *_, cache in shapes)


def test_large_coordinates_do_not_hide_wrong_scores(fault):
    def head(score):
        scales = np.array([640] * 4 + [score], np.float32).reshape(5, 1)
        ports = {"x": [1, 5, 400]}, {"y": [1, 5, 400]}
        return program("s=Sigmoid x; y=Mul s k", 17, {"k": scales}, *ports)

    assert "differ" in fault(head(0.1), head(0.05))


def test_an_epsilon_that_is_subtracted(fault):
    guarded = program("s=Exp x; n=Neg s; e=Sub n 1e-12; y=Div x e")
    assert "epsilon" in fault(guarded, program("s=Exp x; n=Neg s; y=Div x n"))


def test_a_branch_that_no_input_takes(fault):
    def rarely(op, result):
        def branch(op):
            return graph([node(op, ["x"], [op])], {}, {op: [None] * 4})

        nodes = [
            node("ReduceMax", ["x"], ["top"], keepdims=0),
            node("Greater", ["top", "limit"], ["high"]),
            node("If", ["high"], [result], then_branch=branch(op), else_branch=branch("Neg")),
            node("Identity", [result], ["y"]),
        ]
        return model(nodes, weights={"limit": np.float32(1000)})

    assert "a branch that" in fault(rarely("Relu", "r"), rarely("Abs", "r"))
    assert "a branch that" in fault(rarely("Relu", "r"), rarely("Abs", "renamed"))
    assert fault(rarely("Relu", "r"), rarely("Relu", "renamed")) is None


def test_one_name_on_two_axes_makes_no_square(fault):
    ports = {"x": [1, "side", "side"]}, {"y": [None] * 3}
    swapped = "s=Shape x; t=Gather s order; y=Reshape x t"
    weights = {"order": ints(0, 2, 1)}
    assert fault(program(swapped, 17, weights, *ports), program("y=Identity x", 17, {}, *ports))


def test_a_sigmoid_near_zero_may_round_but_hides_no_error(fault):
    def mask(scaling):
        return program(f"{scaling}; l=Sub s 14; y=Sigmoid l")

    ports = {"x": [1, 4, 64, 64]}
    sound = "s=Div x 3; l=Sub s 14; y=Sigmoid l", "t=Sub x 42; l=Mul t 0.33333334; y=Sigmoid l"
    assert fault(*(program(text, inputs=ports) for text in sound)) is None
    assert "before its sigmoid" in fault(mask("s=Div x 30"), mask("s=Div x 29"))


def test_a_repeated_epsilon_does_not_stand_in_for_a_lost_one(fault):
    twice = "s=Exp x; a=Add s 1e-12; b=Add s 1e-12; m=Mul a b"
    guarded = program(f"{twice}; e=Add m 1e-12; y=Sqrt e")
    assert "epsilon" in fault(guarded, program(f"{twice}; y=Sqrt m"))
