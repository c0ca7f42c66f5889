"""Opening files, binding inputs, refusing bad ones, and stamped copies."""

import os
import re
import shlex
import tracemalloc

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper

from layerscope import LayerscopeError, _readers
from layerscope._onnx import wire
from layerscope._onnx.file import read_structure
from layerscope._onnx.stamps import write_stamped_copy
from tests.readers.onnx.build import (
    BOOL,
    INT64,
    counted,
    floats,
    graph,
    ints,
    loaded,
    model,
    node,
    read,
    session,
)


def dense(dims=(2, 64)):
    nodes = [node("MatMul", ["x", "w"], ["t"]), node("Reshape", ["t", "flat"], ["y"])]
    return model(nodes, {"x": list(dims)}, weights={"w": floats(64, 64), "flat": ints(-1)})


def saved(net, path, external=False):
    options = {"location": "weights.bin", "size_threshold": 0} if external else {}
    onnx.save(net, path, save_as_external_data=external, **options)
    return path


def refused(net, inputs=None, **options):
    with pytest.raises(LayerscopeError) as caught:
        counted(net, inputs, **options)
    assert caught.value.exit_status == 2
    return str(caught.value)


def relocated(path, location):
    net = onnx.load(path, load_external_data=False)
    for tensor in net.graph.initializer:
        tensor.external_data[0].value = location
    path.write_bytes(net.SerializeToString())
    return path


def test_missing_empty_and_foreign_files(tmp_path):
    assert "does not exist" in refused(tmp_path / "none.onnx")
    (tmp_path / "empty.onnx").touch()
    assert "is empty" in refused(tmp_path / "empty.onnx")
    (tmp_path / "page.onnx").write_text("<html>Not found</html>")
    assert "not a whole ONNX model" in refused(tmp_path / "page.onnx")


def test_a_file_cut_anywhere_is_refused(tmp_path):
    whole = dense().SerializeToString()
    for length in (*range(1, 150), 5000, *range(len(whole) - 100, len(whole))):
        (tmp_path / "cut.onnx").write_bytes(whole[:length])
        assert "truncated" in refused(tmp_path / "cut.onnx")


@given(st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_damaged_file_is_counted_or_refused_but_never_crashes(tmp_path_factory, damage):
    nodes = [node("Conv", ["x", "w"], ["t"], "/a/Conv", strides=[2]), node("Flatten", ["t"], ["y"])]
    net = model(nodes, {"x": [1, 1, 4]}, weights={"w": floats(1, 1, 2)})
    content = bytearray(net.SerializeToString())
    for place, byte in damage:
        content[place % len(content)] = byte
    path = tmp_path_factory.mktemp("damaged") / "net.onnx"
    path.write_bytes(content)
    try:
        assert counted(path).totals.macs >= 0
    except LayerscopeError as error:
        assert error.exit_status == 2


def test_external_data_is_counted_and_read_on_request(tmp_path):
    result = counted(saved(dense(), tmp_path / "net.onnx", external=True), weights=True)
    assert (result.name, result.totals.macs, result.outputs[0].shape) == ("net.onnx", 8192, (128,))
    assert result.weights[0].values.max == floats(64, 64).max()


def test_missing_or_short_external_data(tmp_path):
    path = saved(dense(), tmp_path / "net.onnx", external=True)
    os.truncate(tmp_path / "weights.bin", 1000)
    assert "weights.bin is truncated" in refused(path)
    (tmp_path / "weights.bin").unlink()
    assert "weights.bin, which is missing" in refused(path)


@pytest.mark.parametrize("way", ["parent", "absolute", "link", "backslash"])
def test_external_data_outside_the_folder(tmp_path, way):
    (tmp_path / "model").mkdir()
    path = saved(dense(), tmp_path / "model" / "net.onnx", external=True)
    outside = (tmp_path / "model" / "weights.bin").rename(tmp_path / "weights.bin")
    (tmp_path / "model" / "link.bin").symlink_to(outside)
    location = {"parent": "../weights.bin", "absolute": str(outside), "link": "link.bin"}
    assert "outside the model's folder" in refused(
        relocated(path, location.get(way, "..\\weights.bin"))
    )


def test_a_hub_cache_of_links_is_accepted(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir()
    snapshot.mkdir()
    saved(dense(), blobs / "net.onnx", external=True)
    for number, name in enumerate(("net.onnx", "weights.bin")):
        (snapshot / name).symlink_to((blobs / name).rename(blobs / str(number)))
    assert counted(snapshot / "net.onnx").totals.params == 4096


def test_a_single_file_over_2_gb_is_counted_without_reading_it(tmp_path):
    """The weight is a hole in a sparse file, after a second `graph` field that merges in."""
    side = 30_000
    length = 4 * side * side
    head = TensorProto(name="w", dims=[side, side], data_type=1).SerializeToString()
    head += b"\x4a" + wire._encoded(length)
    for tag in (b"\x2a", b"\x3a"):
        head = tag + wire._encoded(len(head) + length) + head
    start = model([node("MatMul", ["x", "w"], ["y"])], {"x": [1, side]}).SerializeToString() + head
    path = tmp_path / "huge.onnx"
    path.write_bytes(start)
    os.truncate(path, len(start) + length)
    tracemalloc.start()
    totals = counted(path).totals
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (totals.macs, totals.weight_bytes) == (side * side, length)
    assert peak < 50e6


def test_the_structure_is_still_a_whole_model(tmp_path):
    net = dense()
    net.graph.initializer.append(helper.make_tensor("listed", 1, [2000], floats(2000)))
    structure = read_structure(saved(net, tmp_path / "net.onnx"))
    assert structure.ByteSize() < 1000
    onnx.load_external_data_for_model(structure, str(tmp_path))
    for ours, theirs in zip(structure.graph.initializer, net.graph.initializer, strict=True):
        assert np.array_equal(onnx.numpy_helper.to_array(ours), onnx.numpy_helper.to_array(theirs))


def test_a_cycle_and_a_dangling_input():
    nodes = [node("Add", ["x", "y"], ["t"], "first"), node("Relu", ["t"], ["y"])]
    assert "cycle through the node first" in refused(model(nodes, {"x": [2]}))
    assert "cycle" in refused(model([node("Relu", ["y"], ["y"])], {"x": [2]}))
    assert "the value ghost" in refused(model([node("Relu", ["ghost"], ["y"])], {"x": [2]}))


@pytest.mark.parametrize("dims", [(-5, 64), (2**62, 64), (2**30, 2**30)])
def test_negative_or_huge_dimensions(dims):
    assert "negative or" in refused(dense(dims))
    net = model([node("Add", ["x", "w"], ["y"])], {"x": [1]})
    net.graph.initializer.add(name="w", data_type=1, dims=dims)
    assert "impossible shape" in refused(net)
    filled = model([node("ConstantOfShape", ["s"], ["y"])], {}, weights={"s": ints(*dims)})
    assert "ConstantOfShape" in refused(filled)


def test_a_weight_with_less_data_than_its_shape():
    net = model([node("Add", ["x", "w"], ["y"])], {"x": [1]}, weights={"w": floats(100)})
    net.graph.initializer[0].dims[0] = 10**9
    assert "does not fit its shape" in refused(net)


def test_too_many_operators(monkeypatch):
    monkeypatch.setattr("layerscope._onnx.nodes.MAX_OPERATORS", 1)
    assert "more than 1 operators" in refused(dense())


def test_training_is_refused():
    assert "forward pass only" in refused(dense(), train=True)


@pytest.mark.parametrize("free", ["N", "batch_size", None, -1])
def test_a_free_batch_is_1_and_the_report_says_so(free):
    net = dense((free, 64))
    result = counted(net)
    assert result.totals.macs == 4096
    assert "taken as 1" in result.notes[0]
    assert loaded(net).notes == result.notes
    assert counted(net, "5x64").notes == ()
    assert read(net, batch=3).inputs[0].shape == (3, 64)
    assert read(net, floats(2, 64), batch=3).inputs[0].shape == (3, 64)


def text_model(second=("batch", "sequence")):
    inputs = {"ids": (INT64, ["batch", "sequence"]), "mask:0": (INT64, list(second))}
    return model([node("Mul", ["ids", "mask:0"], ["y"])], inputs)


@pytest.mark.parametrize("second", [("batch", "sequence"), ("batch", "other"), (None, None)])
def test_a_free_dimension_is_refused_with_flags_that_work(second):
    net = text_model(second)
    assert loaded(net).path.is_file()
    message = refused(net)
    assert "ids (batch x sequence)" in message
    flags = shlex.split(message[message.index("--input") :])
    assert counted(net, flags[1::2]).outputs[0].shape == (1, 128)


def test_a_free_first_dimension_that_is_no_batch_is_asked_for():
    assert "--input x=" in refused(dense(("sequence", 64)))


def test_symbols_carry_over_and_dtypes_come_from_the_model():
    for opened in (
        loaded(text_model(), "2x7"),
        loaded(text_model(), {"mask:0": (2, 7)}),
        loaded(text_model(), args=(np.ones((2, 7), np.int32),)),
        loaded(text_model(), kwargs={"ids": np.ones((2, 7), np.int64)}),
    ):
        feeds = _readers.feeds(opened)
        assert [(one.shape, one.dtype) for one in feeds.values()] == [((2, 7), np.int64)] * 2
        assert session(opened.path).run(None, feeds)[0].shape == (2, 7)


def test_made_up_lengths_and_speeds_make_sense():
    inputs = {"audio": ["batch", "time"], "lengths": (INT64, ["batch"]), "speed": [1]}
    feeds = _readers.feeds(loaded(model([node("Relu", ["audio"], ["y"])], inputs), "2x50"))
    assert (feeds["lengths"].tolist(), feeds["speed"].tolist()) == ([50, 50], [1])


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ("2x65", "--input x=2x64"),
        ("64", "does not fit"),
        ("image=2x64", "no input named image"),
        (["2x64", "2x64"], "takes 1"),
        ("2x64:int64", "is float32 in the model"),
        ("[2x64]", "not a list"),
    ],
)
def test_inputs_that_contradict_the_model(inputs, words):
    assert words in refused(dense(), inputs)


def test_a_fixed_batch_stays():
    with pytest.raises(LayerscopeError, match="no free batch"):
        loaded(dense(), batch=8)


@pytest.mark.parametrize(
    ("operator", "shape", "words"),
    [
        (node("Conv", ["x", "w"], ["y"]), "1x4x8x8", "expects 3 channels, not 4"),
        (node("Conv", ["x", "w"], ["y"], strides=[2, 2]), "1x3x2x2", "smaller than its kernel"),
        (node("MatMul", ["x", "w"], ["y"]), "1x3x8x8", "inner dimensions"),
        (node("Add", ["x", "w"], ["y"]), "1x3x8x8", "broadcast"),
        (node("Reshape", ["x", "s"], ["y"]), "1x3x8x8", "192 values"),
        (node("Concat", ["x", "w"], ["y"], axis=0), "1x3x8x8", "more than axis 0"),
        (node("Gather", ["x", "s"], ["y"], axis=1), "1x3x8x8", "entry 7"),
        (node("Squeeze", ["x", "one"], ["y"]), "1x3x8x8", "Squeeze"),
    ],
)
def test_shapes_that_an_operator_rejects(operator, shape, words):
    weights = {"w": floats(2, 3, 3, 3), "s": ints(-1, 7), "one": ints(1)}
    message = refused(model([operator], {"x": list("nchw")}, weights=weights), shape)
    assert f"x={shape}" in message and words in message


def test_the_command_exits_with_2_and_no_traceback(cli, tmp_path):
    done = cli("summary", saved(text_model(), tmp_path / "text.onnx"))
    assert (done.returncode, done.stdout) == (2, "")
    assert "--input ids=1x128" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("external", [False, True])
def test_a_stamped_copy_runs_and_its_stamps_lead_back(tmp_path, external):
    def branch(name):
        return graph([node("MatMul", ["t", "w"], [name])], {}, {name: [2, 64]})

    nodes = [
        node("Relu", ["x"], ["r"], "twin"),
        node("Reshape", ["r", "s"], ["t"]),
        node("If", ["c"], ["y"], then_branch=branch("a"), else_branch=branch("b")),
    ]
    weights = {"w": floats(64, 64), "s": ints(2, 64)}
    net = model(nodes, {"x": [128], "c": (BOOL, [])}, weights=weights)
    feeds = {"x": floats(128), "c": np.array(True)}
    expected = session(net.SerializeToString()).run(["y"], feeds)
    net.graph.node[1].name = "twin"
    path = saved(net, tmp_path / "net.onnx", external)
    before, folder = path.read_bytes(), tmp_path / "copy"
    folder.mkdir()

    copy, originals = write_stamped_copy(path, folder)
    assert np.array_equal(session(copy).run(["y"], feeds), expected)
    assert path.read_bytes() == before
    stamped, result = onnx.load(copy).graph, read(path)
    assert all(re.fullmatch(r"__n\d+__", one.name) for one in stamped.node)
    assert [originals[one.name] for one in stamped.node] == ["twin", "twin#2", "y"]
    assert {"twin", "twin#2", "y"} < {op.name for op in result.ops}
    assert {originals[name] for name in originals if "t" in name} == {"r", "t", "w", "s"}
