import json
from itertools import pairwise

import numpy as np
import onnxruntime
import pytest

import layerscope
from tests.analysis.parts import Net, conv_chain, conv_row, ncnn_log, rknn1_log, rknn2_log

WIDTHS = [8, 16, 16, 16, 32, 8]
PAIRS = list(pairwise(WIDTHS))
MACS = [before * after * 9 * 8 * 8 for before, after in PAIRS]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return conv_chain(tmp_path_factory.mktemp("models") / "net.onnx", WIDTHS)


def matched_names(report):
    operators, kernels = report.models[0].operators, report.runs[0].kernels
    return [operators[k.operators[0]].name for k in kernels if k.operators and k.macs]


def is_refused(report):
    run = report.runs[0]
    unjoined = not any(kernel.layers for kernel in run.kernels) and not report.model_of(run)
    return unjoined and "doesn't look like the log's model" in run.warnings[-1]


@pytest.mark.parametrize(("name", "way"), [("c{}_ConvRelu", "name"), ("other{}", "shape")])
def test_rknn2_rows_match_by_name_or_else_by_shape(tmp_path, model, name, way):
    rows = [conv_row(10, *pair, name=name.format(n)) for n, pair in enumerate(PAIRS)]
    report = layerscope.explain(rknn2_log(tmp_path / "log", rows), model=model, chip="rk3568")
    assert matched_names(report) == ["c0", "c1", "c2", "c3", "c4"]
    assert f"5 of 5 rows are matched to net.onnx by {way}" in report.runs[0].notes[-1]
    assert report.runs[0].roofline.macs == sum(MACS)


def test_the_tiles_of_one_operator_share_its_macs(tmp_path, model):
    rows = [conv_row(10, *pair, name=f"c{n}") for n, pair in enumerate(PAIRS[:-1])]
    rows += [conv_row(10, 16, 8, name=f"c4_tile{tile}") for tile in (1, 0)]
    report = layerscope.explain(rknn2_log(tmp_path / "log", rows), model=model)
    assert matched_names(report)[-2:] == ["c4", "c4"]
    assert sum(kernel.macs or 0 for kernel in report.runs[0].kernels) == sum(MACS)


def test_equal_names_with_other_sizes_match_nothing(tmp_path, model):
    rows = [conv_row(10, *pair, side=16, name=f"c{n}") for n, pair in enumerate(PAIRS)]
    assert is_refused(layerscope.explain(rknn2_log(tmp_path / "log", rows), model=model))


def test_a_whole_log_of_a_shorter_model_matches_nothing(tmp_path, model):
    rows = [conv_row(10, *pair, name=f"c{n}") for n, pair in enumerate(PAIRS[:3])]
    assert is_refused(layerscope.explain(rknn2_log(tmp_path / "net.onnx", rows), model=model))


@pytest.mark.parametrize("count", [4, 5, 6])
def test_rows_with_no_names_or_shapes_match_only_one_for_one(tmp_path, model, count):
    log = rknn1_log(tmp_path / "log", [("convolution", "CONVOLUTION", 10)] * count)
    report = layerscope.explain(log, model=model)
    if count == len(MACS):
        assert [kernel.macs for kernel in report.runs[0].kernels] == MACS
        assert "order alone" in report.runs[0].notes[-1]
    else:
        assert is_refused(report)


def test_the_model_shows_that_an_ncnn_log_is_cut(tmp_path, model):
    log = ncnn_log(tmp_path / "log", [("Convolution", f"c{n}", 1.0) for n in (1, 2, 3)])
    report = layerscope.explain(log, model=model)
    assert report.runs[0].partial and matched_names(report) == ["c1", "c2", "c3"]


def test_tensorrts_fused_names_match_in_any_order(tmp_path, model):
    order = (0, 2, 1, 3, 4)
    names = [f"constant{n} + QuantizeLinear_9{n} + Conv_9{n} + PWN(Relu_9{n})" for n in order]
    rows = [{"name": name, "timeMs": 1, "averageMs": 1, "percentage": 20} for name in names]
    (log := tmp_path / "profile.json").write_text(json.dumps([{"count": 1}, *rows]))
    assert matched_names(layerscope.explain(log, model=model)) == [f"c{n}" for n in order]


def counters(path, names, head=""):
    row = "EXECUTED layerType: Convolution execType: jit realTime (ms): 1.0 cpuTime (ms): 1.0"
    table = "".join(f"{name} {row}\n" for name in names)
    path.write_text(f"{head}{table}Total time: {len(names)} milliseconds\n")
    return path


def test_names_cut_short_give_the_macs_but_match_no_row(tmp_path):
    net, x = Net([1, 8, 8, 8]), "x"
    for place in range(3):
        x = net.conv(x, 8, 8, name=f"/backbone/stage1/{place}/Conv")
    model = net.save(tmp_path / "net.onnx")

    def explain(names):
        return layerscope.explain(counters(tmp_path / "log", names), model=model, chip="pi5")

    report = explain(["/backbone/stage1..."] * 3)
    assert (report.runs[0].roofline.macs, matched_names(report)) == (3 * 8 * 8 * 9 * 8 * 8, [])
    assert is_refused(explain(["/backbone/stage1..."] * 4))
    assert is_refused(explain(["/neck/stage1/con..."] * 3))


def test_a_name_that_is_cut_in_openvino_s_own_ending_matches(tmp_path, model):
    log = counters(tmp_path / "log", [f"c{n}/WithoutB..." for n in range(5)])
    assert matched_names(layerscope.explain(log, model=model)) == ["c0", "c1", "c2", "c3", "c4"]


def test_a_log_of_another_batch_does_not_get_the_macs(tmp_path, model):
    log = counters(tmp_path / "log", [f"c{n}" for n in range(5)], "Model batch size: 4\n")
    report = layerscope.explain(log, model=model)
    assert not report.model_of(report.runs[0]) and "batch of 4" in report.runs[0].warnings[0]


def test_a_real_onnx_runtime_trace_gets_all_the_macs(tmp_path, model):
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    session = onnxruntime.InferenceSession(model, options)
    session.run(None, {"x": np.zeros((1, 8, 8, 8), np.float32)})
    report = layerscope.explain(session.end_profiling(), model=model)
    assert [kernel.macs for kernel in report.runs[0].kernels if kernel.macs] == MACS


def test_among_several_models_only_the_namesake_is_the_model(tmp_path, model):
    log = tmp_path / "bench.log"
    log.write_text("".join(f"{n}  min = 1.00  max = 3.00  avg = 2.00\n" for n in ("net", "net2")))
    report = layerscope.explain(log, model=model)
    assert [bool(report.model_of(run)) for run in report.runs] == [True, False]


@pytest.mark.parametrize(
    ("log", "name", "macs"),
    [
        ("onnxruntime/resnet50_int8_plain.json", "resnet50", 4.089e9),
        ("trtexec/resnet_a100_qat.json", "resnet18", 1.814e9),
        ("rknn1/resnet18_v1.7.1_device.log", "resnet18", 1.814e9),
        ("rknn2/build_resnet18_rk3588_i8.log", "resnet18", 1.814e9),
        ("rknn2/build_resnet18_rk3588_i8.log", "resnet34", None),
        ("onnxruntime/resnet50_int8_plain.json", "resnet18", None),
    ],
)
def test_real_logs_against_torchvisions_published_macs(shared, log, name, macs):
    pytest.importorskip("torchvision")
    report = layerscope.explain(shared / "logs" / log, model=f"torchvision:{name}")
    if macs:
        assert sum(k.macs or 0 for k in report.runs[0].kernels) == pytest.approx(macs, rel=1e-3)
    else:
        assert is_refused(report)
