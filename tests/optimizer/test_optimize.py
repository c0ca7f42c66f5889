import errno
import json
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import psutil
import pytest

import layerscope
from layerscope import LayerscopeError
from layerscope._base.child import Child
from layerscope._base.errors import RunError
from layerscope._cli.output import exit_status
from layerscope._onnx import storage
from layerscope._optimizer import candidates, engines, execution, run
from layerscope._optimizer.engines import Engine
from layerscope._readers.onnx import ports
from layerscope._readers.onnx.arrays import make_feeds
from layerscope._request import Source
from tests.onnx.test_rewrites import program
from tests.optimizer import faults
from tests.optimizer.graphs import (
    assert_same_outputs,
    conv_bn_mish,
    inputs_for,
    model,
    node,
    normal,
    op_types,
    saved,
    session,
)


def chosen(report):
    (row,) = [row for row in report.candidates if row.chosen]
    return row


def verdicts(report):
    return {row.name: row.verdict for row in report.candidates}


def test_the_fastest_wins_though_it_is_larger(optimize, clock, tmp_path):
    clock.cost = lambda ops: 1000 if "Softplus" in ops else 300
    report = optimize(conv_bn_mish())
    assert chosen(report).steps == ("fold-batchnorm", "mish-sigmoid")
    assert report.comparison.latency.low < 0.3 < report.comparison.latency.high
    assert [run.model for run in report.runs] == ["in.onnx", "layerscope", "out.onnx"]
    assert [model.totals.macs for model in report.models] == [8 * 8 * 8 * 4 * 9] * 2
    assert_same_outputs(tmp_path / "in.onnx", tmp_path / "out.onnx", inputs_for(conv_bn_mish()))
    report.save(tmp_path / "r.json")
    assert str(layerscope.load(tmp_path / "r.json")) == str(report)


def test_a_tie_goes_to_the_smaller_graph(optimize):
    report = optimize(conv_bn_mish())
    assert (chosen(report).name, chosen(report).nodes) == ("layerscope", 4)
    assert chosen(report).verdict == "no measurable difference"


@pytest.mark.parametrize("figure", ["cost", "memory"])
def test_a_tie_never_goes_to_a_file_that_measured_worse(figure, optimize, clock):
    step = {"cost": 1.015, "memory": 1.1}[figure]
    setattr(clock, figure, lambda ops: 1000 if "BatchNormalization" in ops else 1000 * step)
    report = optimize(conv_bn_mish())
    assert verdicts(report)["layerscope"] == "no measurable difference"
    assert report.candidates[0].chosen


def test_a_clear_loser_is_timed_once(optimize, clock):
    clock.cost = lambda ops: 1000 if "Softplus" in ops else 300
    optimize(conv_bn_mish())
    assert ["layerscope" in names for names in clock.passes] == [True, False]


def test_files_that_run_the_same_kernels_share_a_timing(optimize, clock, monkeypatch):
    monkeypatch.setattr(candidates, "can_describe_execution", execution.can_describe_execution)
    clock.cost = lambda ops: 1000 if "Softplus" in ops else 2000
    report = optimize(conv_bn_mish(), only=None)
    assert (chosen(report).name, chosen(report).run) == ("layerscope", 0)
    assert chosen(report).verdict == "same kernels as original"
    assert clock.passes == [["original", "layerscope + mish-sigmoid"]]
    assert {row.name: row.status for row in report.candidates}["onnx-ir"] == "skipped"


@pytest.mark.parametrize("gains", [True, False])
def test_the_plain_clean_up_is_timed_only_if_removing_work_gains_nothing(gains, optimize, clock):
    clock.cost = lambda ops: 500 if gains and "Mul" not in ops else 1000
    weights = {"w": normal(4, 4, 1, 1), "k": normal(1)}
    report = optimize(program("i=Identity x; c=Conv i w; y=Mul c k", weights=weights))
    assert (verdicts(report)["layerscope"] == "not timed") == gains
    assert chosen(report).steps == ("fold-scales",) or not gains


def test_a_rewrite_that_only_slows_is_left_out_of_the_others(optimize, clock):
    clock.cost = lambda ops: 1000 - 500 * ("Softplus" not in ops) + 200 * (ops.count("Conv") == 1)
    text = "s=Softplus x; t=Tanh s; m=Mul x t; c=Conv m w; y=Conv c v"
    weights = {"w": normal(8, 4, 1, 1), "v": normal(4, 8, 1, 1)}
    report = optimize(program(text, weights=weights))
    assert "layerscope + mish-sigmoid + merge-convs" in verdicts(report)
    assert chosen(report).steps == ("mish-sigmoid",)


def test_a_time_limit_writes_the_best_so_far(optimize, clock, tmp_path):
    report = optimize(conv_bn_mish(), only=None, int8=True, time_limit=1e-3)
    assert report.candidates[0].chosen and not clock.passes and exit_status(report) == 0
    assert (tmp_path / "out.onnx").read_bytes() == (tmp_path / "in.onnx").read_bytes()
    assert any("ended the search" in note for note in report.notes)


def test_the_original_is_written_where_all_else_is_slower(optimize, clock, tmp_path):
    clock.cost = lambda ops: 1000 if "BatchNormalization" in ops else 1200
    report = optimize(conv_bn_mish())
    assert report.candidates[0].chosen and exit_status(report) == 0
    assert verdicts(report)["layerscope"] == "slower"
    assert "nothing that passed was faster" in str(report)
    assert (tmp_path / "out.onnx").read_bytes() == (tmp_path / "in.onnx").read_bytes()


def test_a_lucky_first_timing_does_not_win(optimize, clock):
    luck = iter([700])
    clock.cost = lambda ops: next(luck, 1010) if "Sigmoid" in ops else 1000 + 5 * len(ops)
    assert "mish-sigmoid" not in chosen(optimize(conv_bn_mish())).steps


@pytest.mark.parametrize("only", ["layerscope", "onnx-ir"])
def test_apply_forces_a_slower_rewrite(only, optimize, clock, tmp_path):
    clock.cost = lambda ops: 1000 if "BatchNormalization" in ops and "Tanh" in ops else 2000
    report = optimize(conv_bn_mish(), only=only, apply="mish-sigmoid,fold-batchnorm,spp-cascade")
    assert not {"Softplus", "BatchNormalization"} & {*op_types(tmp_path / "out.onnx")}
    assert chosen(report).verdict == "slower"
    (failed,) = [check for check in report.checks if not check.passed]
    assert failed.message == "it is without spp-cascade: the model has nothing for it to change"
    assert exit_status(report) == 1


def test_replace_is_labelled_and_its_drift_reported(optimize, tmp_path):
    report = optimize(conv_bn_mish(), replace="Mish=ReLU")
    assert op_types(tmp_path / "out.onnx") == ["Conv", "Relu"]
    assert chosen(report).effect == "retrain" and "needs retraining" in report.warnings[0]
    assert report.checks[0].relative_error > 1e-3 and exit_status(report) == 0


@pytest.mark.parametrize("static", [True, False])
def test_int8_without_data_is_written_as_unchecked(static, optimize, clock, tmp_path):
    clock.cost = lambda ops: 500 if {"QuantizeLinear", "ConvInteger"} & {*ops} else 1000
    np.save(tmp_path / "samples.npy", normal(6, 4, 8, 8))
    calibration = tmp_path / "samples.npy" if static else None
    report = optimize(conv_bn_mish("N"), int8=True, calibration=calibration)
    assert ("QuantizeLinear" if static else "ConvInteger") in op_types(tmp_path / "out.onnx")
    feeds = {"x": normal(6, 4, 8, 8)}
    want, got = (session(tmp_path / name).run(None, feeds)[0] for name in ("in.onnx", "out.onnx"))
    error = np.linalg.norm(got - want) / np.linalg.norm(want)
    assert error < 0.1 and report.checks[0].relative_error == pytest.approx(error, rel=0.5)
    assert not report.checks[0].conclusive and report.output_precision == "int8"
    assert str(report).endswith("out.onnx in int8")


def test_int8_is_left_alone_where_slower_unless_applied(optimize, clock):
    clock.cost = lambda ops: 1300 if "ConvInteger" in ops else 1000
    report = optimize(conv_bn_mish(), int8=True)
    assert "int8" not in chosen(report).steps and "no faster here" in report.warnings[0]
    assert report.output_precision == "float32"
    assert "int8" in chosen(optimize(conv_bn_mish(), apply="int8")).steps


def test_fp16_keeps_float32_inputs_and_outputs(optimize, clock, tmp_path):
    clock.cost = lambda ops: 1300 if "Cast" in ops else 1000
    report = optimize(conv_bn_mish(), fp16=True)
    assert set(report.models[1].weight_bytes_by_dtype) == {"float16"}
    (y,) = session(tmp_path / "out.onnx").run(None, inputs_for(conv_bn_mish()))
    assert y.dtype == np.float32 and 0 < report.checks[0].relative_error < 2**-8


def test_fp16_that_cannot_hold_the_weights_is_refused(optimize):
    report = optimize(program("y=MatMul x w", weights={"w": 1e7 * normal(8, 8)}), fp16=True)
    assert report.candidates[0].chosen and "refused, as its outputs differ" in report.warnings[0]


def declared(path):
    graph = onnx.load(path).graph
    shapes = (port.type.tensor_type.shape for port in (*graph.input, *graph.output))
    return [[dim.dim_param or dim.dim_value for dim in shape.dim] for shape in shapes]


def test_dynamic_dimensions_stay_unless_pinned(optimize, tmp_path):
    ports = {"x": ["N", 3, "H", "W"]}, {"y": ["N", 3, "h", "w"]}
    proto = model([node("Identity", ["x"], ["i"]), node("Relu", ["i"], ["y"])], *ports)
    assert "x=1x3x224x224" in optimize(proto).notes[0]
    assert declared(tmp_path / "out.onnx") == [ports[0]["x"], ports[1]["y"]]
    optimize(proto, (2, 3, 5, 7), fix_shapes=True)
    assert declared(tmp_path / "out.onnx") == [[2, 3, 5, 7]] * 2


def test_a_default_can_still_be_overridden_unless_frozen(optimize, tmp_path):
    inputs = {"x": [4], "k": [4]}
    proto = program("n=Neg k; i=Identity x; y=Add i n", 17, {"k": normal(4)}, inputs, {"y": [4]})
    assert "--apply freeze-initializers" in str(optimize(proto, only=None))
    assert_same_outputs(
        tmp_path / "in.onnx", tmp_path / "out.onnx", {"x": normal(4), "k": 9 * normal(4)}
    )
    optimize(proto, apply="freeze-initializers")
    assert op_types(tmp_path / "out.onnx") == ["Add"]


def test_engines_that_crash_hang_fail_or_err_are_rows(tmp_path, clock, monkeypatch, capfd):
    names = ("crash", "complain", "nudge_weights", "hang")
    faulty = [Engine(name, "numpy", getattr(faults, name)) for name in names]
    monkeypatch.setattr(engines, "ENGINES", engines.ENGINES + faulty)
    call = Child.call

    def impatient(child, function, *arguments):
        hangs = arguments[1:2] == (faulty[-1:],)
        child.timeout = 0.5 if hangs else 300
        return call(child, function, *arguments)

    monkeypatch.setattr(Child, "call", impatient)
    before = set(psutil.Process().children())
    source = saved(conv_bn_mish(), tmp_path / "in.onnx")
    report = layerscope.optimize(source, output=tmp_path / "out.onnx", only=[*names, "layerscope"])
    found = verdicts(report)
    assert found["crash"] == "failed: The process crashed with SIGSEGV."
    assert [row.status for row in report.candidates[3:]] == [
        "failed",
        "failed",
        "refused",
        "failed",
    ]
    assert report.candidates[4].reason == "ValueError: no such pass"
    assert found["complain"] == "failed: ValueError: no such pass"
    assert found["hang"].startswith("failed: Timed out")
    assert found["nudge_weights"].startswith("refused: its outputs differ")
    assert chosen(report).name == "layerscope" and exit_status(report) == 0
    assert set(psutil.Process().children()) == before and capfd.readouterr() == ("", "")


def test_a_candidate_that_the_target_rejects_is_a_row(optimize, clock):
    clock.cost = lambda ops: "no Sigmoid here" if "Sigmoid" in ops else 1000 + 10 * len(ops)
    report = optimize(conv_bn_mish(), apply="mish-sigmoid")
    assert verdicts(report)["layerscope + mish-sigmoid"] == "failed: no Sigmoid here"
    assert chosen(report).name == "layerscope" and exit_status(report) == 1


def test_an_original_that_the_target_rejects_can_be_rescued(optimize, clock):
    clock.cost = lambda ops: "no Softplus here" if "Softplus" in ops else 1000
    report = optimize(conv_bn_mish())
    assert "mish-sigmoid" in chosen(report).steps and "no Softplus here" in str(report)


def test_a_target_that_runs_nothing_is_an_error(optimize, clock, tmp_path):
    clock.cost = lambda ops: "the device is gone"
    with pytest.raises(LayerscopeError, match="the device is gone") as caught:
        optimize(conv_bn_mish())
    assert caught.value.exit_status == 3 and not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"only": "onnxsin"}, "Use one of: layerscope, onnxsim"),
        ({"only": "onnxruntime"}, "--runtime-ops"),
        ({"apply": "mish"}, "mish-sigmoid"),
        ({"replace": "mish"}, "like mish=relu"),
        ({"int8": True, "fp16": True}, "exclude each other"),
        ({"calibration": "x.npy"}, "is for --int8"),
        ({"keep_float": "x"}, "is for --int8"),
        ({"keep_float": "head.*", "int8": True}, "matches no layer"),
        ({"max_drop": "1%"}, "Give --data"),
        ({"time_limit": 0}, "number of seconds"),
        ({"runtime": "torch"}, "Use --runtime onnxruntime"),
    ],
)
def test_bad_flags_are_refused(flags, message, optimize):
    with pytest.raises(LayerscopeError, match=message) as caught:
        optimize(conv_bn_mish(), **flags)
    assert caught.value.exit_status == 2


def test_an_engine_that_is_missing(optimize, monkeypatch):
    table = [engines.OWN_ENGINE, Engine("gone", "no_such_engine", None)]
    monkeypatch.setattr(engines, "ENGINES", table)
    assert "not tried: gone" in optimize(conv_bn_mish(), only=None).notes[0]
    with pytest.raises(LayerscopeError, match=r"\.\[optimize\]"):
        optimize(conv_bn_mish(), only="gone")


def external(folder):
    proto = conv_bn_mish(channels=512)
    onnx.save(proto, folder / "in.onnx", save_as_external_data=True, location="weights.bin")
    return folder / "in.onnx"


@pytest.mark.parametrize("name", ["in.onnx", "weights.bin", "link.onnx"])
def test_no_input_file_is_overwritten(name, tmp_path):
    source = external(tmp_path)
    (tmp_path / "link.onnx").symlink_to(source)
    with pytest.raises(LayerscopeError, match="would be overwritten"):
        layerscope.optimize(source, output=tmp_path / name)


@pytest.mark.parametrize("cost", [len, lambda ops: 1 if "BatchNormalization" in ops else 9])
def test_the_result_of_external_data_stands_alone(cost, optimize, clock, tmp_path):
    clock.cost = cost
    (home := tmp_path / "home").mkdir()
    layerscope.optimize(external(home), output=tmp_path / "out.onnx", only="layerscope")
    shutil.rmtree(home)
    whole = conv_bn_mish(channels=512)
    assert_same_outputs(saved(whole, tmp_path / "a.onnx"), tmp_path / "out.onnx", inputs_for(whole))


class InProcess:
    def call(self, function, *arguments):
        return function(*arguments)

    def close(self):
        pass


def test_a_model_beyond_one_file_gets_a_data_file(clock, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "SINGLE_FILE_BYTES", 1000)  # stands for 2 GB
    monkeypatch.setattr(run, "Child", lambda *_: InProcess())
    (out := tmp_path / "out").mkdir()
    report = layerscope.optimize(external(tmp_path), output=out / "m.onnx", only="layerscope")
    assert "weights are in m.onnx.data" in report.notes[0]
    assert sorted(file.name for file in out.iterdir()) == ["m.onnx", "m.onnx.data"]
    assert_same_outputs(tmp_path / "in.onnx", out / "m.onnx", inputs_for(conv_bn_mish()))


def test_a_full_disk_leaves_the_old_output(optimize, tmp_path, monkeypatch):
    def fill(source, target):
        target.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "out.onnx").write_bytes(b"old")
    monkeypatch.setattr(candidates.shutil, "copyfile", fill)
    with pytest.raises(LayerscopeError, match="No space left"):
        optimize(conv_bn_mish())
    assert sorted(file.name for file in tmp_path.iterdir()) == ["in.onnx", "out.onnx"]
    assert (tmp_path / "out.onnx").read_bytes() == b"old"


def test_ctrl_c_leaves_no_file_and_no_process(tmp_path, monkeypatch):
    (scratch := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    source = saved(conv_bn_mish(), tmp_path / "in.onnx")
    command = [sys.executable, "-m", "layerscope", "optimize", source, "-o", tmp_path / "out.onnx"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        while not any(scratch.glob("layerscope-*/*/out.onnx")) and process.poll() is None:
            time.sleep(0.05)
        children = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.stderr.read()
    assert process.returncode == 130 and children
    assert not any(child.is_running() for child in children)
    assert sorted(file.name for file in tmp_path.rglob("*")) == ["in.onnx", "tmp"]


def test_the_command_with_the_base_install_alone(cli, tmp_path):
    for name in ("onnxscript", "torch", "scipy"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('not in the base install')")
    source, result = saved(conv_bn_mish(), tmp_path / "in.onnx"), tmp_path / "out.onnx"
    flags = ["--only", "layerscope", "--apply", "mish-sigmoid", "--runs", 8, "--warmup", 1]
    done = cli(
        "optimize",
        source,
        "-o",
        result,
        *flags,
        "--format",
        "json",
        env={"PYTHONPATH": str(tmp_path)},
    )
    assert done.returncode == 0, done.stderr
    assert all(run["latency_us"]["median"] > 0 for run in json.loads(done.stdout)["runs"])
    assert "BatchNormalization" not in op_types(result)
    assert_same_outputs(source, result, inputs_for(conv_bn_mish()))


@pytest.mark.filterwarnings("ignore")
def test_resnet18_goes_from_69_nodes_to_49(optimize, tmp_path):
    torch, vision = pytest.importorskip("torch"), pytest.importorskip("torchvision")
    net, path = vision.models.resnet18().eval(), tmp_path / "resnet18.onnx"
    for tensor in (t for t in net.state_dict().values() if t.ndim == 1):
        tensor.uniform_(0.5, 1)  # equal tensors would be shared, through more nodes
    torch.onnx.export(
        net, (torch.zeros(1, 3, 32, 32),), path, dynamo=False, do_constant_folding=False
    )
    report = layerscope.optimize(path, output=tmp_path / "out.onnx", only="layerscope")
    assert (report.candidates[0].nodes, len(op_types(tmp_path / "out.onnx"))) == (69, 49)


def test_a_pytorch_model_is_exported_with_a_warning(optimize, tmp_path):
    pytest.importorskip("torch")
    code = "import torch\ndef net():\n    return torch.nn.Sequential(torch.nn.Linear(4, 2))\n"
    (tmp_path / "tiny_net.py").write_text(code)
    name, output = f"{tmp_path}/tiny_net.py:net", tmp_path / "out.onnx"
    report = layerscope.optimize(name, (1, 4), output=output, only="layerscope")
    assert "random weights" in report.warnings[0] and op_types(output) == ["Gemm"]
    assert [check.passed for check in report.checks] == [True] * 3


def test_an_export_that_differs_from_the_module_fails_a_check(optimize, tmp_path):
    torch = pytest.importorskip("torch")

    class Net(torch.nn.Module):
        def forward(self, x):
            return x.relu() if torch.onnx.is_in_onnx_export() else x.abs()

    report = layerscope.optimize(Net(), (1, 64), output=tmp_path / "out.onnx", only="layerscope")
    assert exit_status(report) == 1 and report.checks[-1].subject == "Net as exported"


def test_strings_sequences_and_maps(optimize):
    proto = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17, "ai.onnx.ml" : 2]>
    g (string[1,2] words, seq(float[1,2]) parts) => (seq(map(int64, float)) y, string[1,2] same) {
        counts = ai.onnx.ml.LabelEncoder<keys_strings = ["a"], values_floats = [1.0]>(words)
        joined = ConcatFromSequence<axis = 0>(parts)
        sums = Add(joined, counts)
        copy = Identity(sums)
        y = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1]>(copy)
        same = Identity(words)
    }""")
    report = optimize(proto, "parts=[1x2]")
    assert chosen(report).name == "layerscope" and exit_status(report) == 0


def test_a_map_is_fed_with_the_keys_that_the_model_knows(optimize, tmp_path):
    proto = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17, "ai.onnx.ml" : 2]>
    g (map(string, float) x) => (float[1,2] y) {
        row = ai.onnx.ml.DictVectorizer<string_vocabulary = ["age", "size"]>(x)
        copy = Identity(row)
        y = Relu(copy)
    }""")
    assert make_feeds(ports.bind(proto.graph, Source(None))) == {"x": {"age": 1.0, "size": 1.0}}
    report = optimize(proto)
    assert chosen(report).name == "layerscope" and exit_status(report) == 0
    assert layerscope.profile(tmp_path / "out.onnx", runs=2).runs[0].kernels


def test_int8_with_nothing_to_quantise_says_so(optimize):
    report = optimize(program("y=Relu x"), int8=True)
    assert report.candidates[0].chosen and "nothing for it to change" in report.warnings[0]


def test_calibration_data_settles_the_free_sizes(optimize, tmp_path):
    proto = program("y=Conv x w", 17, {"w": normal(4, 3, 3, 3)}, {"x": ["N", 3, "H", "W"]})
    np.save(samples := tmp_path / "samples.npy", normal(5, 3, 10, 12))
    report = optimize(proto, apply="int8", calibration=samples)
    assert "int8" in chosen(report).steps and report.models[0].inputs[0].shape == (1, 3, 10, 12)


def test_what_describes_the_inputs_and_outputs_survives_an_engine(optimize, tmp_path):
    pytest.importorskip("onnxslim")
    before = program("i=Identity x; y=Relu i")
    before.graph.metadata_props.add(key="source", value="camera")
    for port in (*before.graph.input, *before.graph.output):
        port.doc_string, port.type.denotation = "RGB", "IMAGE"
        port.type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    assert chosen(optimize(before, only="onnxslim")).name == "onnxslim"
    after = onnx.load(tmp_path / "out.onnx")
    for field in ("input", "output", "metadata_props"):
        assert getattr(after.graph, field) == getattr(before.graph, field)


def test_onnxscript_keeps_an_epsilon(optimize, tmp_path):
    pytest.importorskip("onnxscript")
    report = optimize(program("i=Mul x 1; s=Mul i i; a=Add s 1e-12; y=Sqrt a"), only="onnxscript")
    assert chosen(report).name == "onnxscript"
    assert op_types(tmp_path / "out.onnx") == ["Mul", "Add", "Sqrt"]


def test_agreement_says_little_where_the_input_does_not_get_through(optimize):
    for gain, doubted in (("1e-9", True), ("2", False)):
        report = optimize(program(f"i=Identity x; m=Mul i {gain}; y=Add m 1"))
        assert ("says little" in report.checks[0].message) == doubted


def test_a_length_that_is_drawn_is_counted_alike_before_and_after(optimize):
    text = (
        "i=Identity x; r=RandomNormalLike i; g=Greater r 0; n=NonZero g; f=CastLike n x;"
        "t=Transpose f; y=MatMul t w"
    )
    proto = program(text, 17, {"w": normal(1, 8)}, {"x": [100_000]}, {"y": [None, 8]})
    before, after = optimize(proto).models
    assert before.totals.macs == after.totals.macs == pytest.approx(50_000 * 8, rel=0.02)


@pytest.mark.parametrize("name", ["sample.npy", "report.json", "model.ort"])
def test_an_output_named_like_another_kind_of_file_is_refused(name, tmp_path):
    with pytest.raises(LayerscopeError, match=r"End it in \.onnx"):
        layerscope.optimize(saved(conv_bn_mish(), tmp_path / "in.onnx"), output=tmp_path / name)


def test_a_full_temporary_folder_is_named(tmp_path, monkeypatch):
    class Full(InProcess):
        def call(self, function, *arguments):
            raise RunError("OSError: No space left on device")

    monkeypatch.setattr(run, "Child", lambda *_: Full())
    with pytest.raises(LayerscopeError, match=r"working copy.*No space.*TMPDIR"):
        layerscope.optimize(external(tmp_path), output=tmp_path / "out.onnx")


@pytest.mark.parametrize("vocabulary", [30, 10_000])
def test_drift_is_measured_on_ordinary_tokens(vocabulary, optimize):
    table = normal(vocabulary, 16)
    table[:2] *= 1e-3  # padding, which 8 bits round to nothing
    inputs = {"input_ids": (onnx.TensorProto.INT64, [1, 32])}
    proto = program("y=Gather table input_ids", 17, {"table": table}, inputs, {"y": [1, 32, 16]})
    report = optimize(proto, apply="int8")
    assert "int8" in chosen(report).steps and report.checks[0].relative_error < 0.05
