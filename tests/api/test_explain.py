import json
import re
import subprocess
import sys

import pytest

import layerscope
from layerscope import LayerscopeError
from tests.analysis.parts import conv_row, ncnn_log, rknn1_log, rknn2_log, rules
from tests.logs.forms import sample

ROWS = [("convolution", "CONVOLUTION", 8000), ("mish", "unknown", 2000)] * 2


@pytest.fixture
def log(tmp_path):
    return rknn1_log(tmp_path / "net.log", ROWS)


@pytest.fixture
def forum(shared):
    return shared / "logs/rknn1/yolov4_fp16_forum.log"


def test_the_forum_log_alone_blames_mish_and_asks_for_the_rest(forum):
    report = layerscope.explain(forum)
    mish, pools = report.findings
    assert (mish.max_saving_us, mish.effect, len(mish.kernels)) == (684_552, "retrain", 72)
    assert mish.max_speedup == pytest.approx(3_542_149 / (3_542_149 - 684_552))
    assert mish.command.endswith("--replace mish=relu")
    assert pools.max_saving_us == 49_092 + 67_115
    assert "--chip" in report.notes[0] and "--precision" in report.notes[0]
    assert all(share in str(report) for share in ("75.6%", "19.3%", "3.6%", "1.24x"))


def test_the_forum_log_with_its_chip_puts_quantising_first(forum):
    report = layerscope.explain(forum, chip="rk1808", precision="fp16", macs="64G")
    assert rules(report)[:2] == ["wrong-precision", "costly-activation"]
    assert report.runs[0].roofline.min_latency_us == pytest.approx(1_280_000)
    assert 3_542_149 - 1_140_000 < report.findings[0].max_saving_us < 3_542_149  # 1.14 s in int8
    assert "Yes, for float16 on rk1808" in str(report) and not report.notes


def test_each_shared_log_gets_the_findings_that_it_deserves(shared):
    expected = {
        "inspector_docs_excerpt.log": ["cpu-fallback"],
        "efficientdet_lite0_xnnpack_recent.log": ["post-processing"],
        "layers_yolov7_cpu.log": ["costly-activation"],
        "yolov4_fp16_forum.log": ["costly-activation", "large-pools"],
        "attention_fp16_v2.log": ["copy-overhead"],
        "build_erf_rk3566_i8.log": ["cpu-fallback"],
        "seafusion_fp16_eval_perf.csv": ["wrong-precision", "copy-overhead"],
        "caffe2_efficientnet_b0_ms.log": ["costly-activation", "unfused-batchnorm"],
        "mobilenet_qat.json": ["copy-overhead"],
        "resnet_a100_qat.json": ["copy-overhead"],
    }
    for entry in json.loads((shared / "logs/index.json").read_text()):
        path = shared / "logs" / entry["path"]
        report = layerscope.explain(path)
        assert rules(report) == expected.get(path.name, []), path.name
        assert str(report)


@pytest.mark.parametrize("macs", ["64G", "64g", "64 GMACs", "6.4e10", 64e9, "64,000,000,000"])
def test_macs_are_read_in_any_usual_form(tmp_path, macs):
    slow = rknn1_log(tmp_path / "slow.log", [("convolution", "CONVOLUTION", 2_000_000)] * 2)
    report = layerscope.explain(slow, chip="rk1808", precision="fp16", macs=macs)
    assert report.runs[0].roofline.macs == 64 * 10**9


@pytest.mark.parametrize(
    ("keywords", "remedy"),
    [
        ({"macs": "lots"}, "such as 64G"),
        ({"macs": 64}, "such as 64G"),
        ({"macs": "-1G"}, "such as 64G"),
        ({"macs": float("nan")}, "such as 64G"),
        ({"chip": "z80"}, "rk3588"),
        ({"precision": "int7"}, "fp16"),
        ({"input": "1x3"}, "--model"),
        ({"top": 0}, "1 or more"),
    ],
)
def test_bad_flags_name_their_remedy(log, keywords, remedy):
    with pytest.raises(LayerscopeError, match=remedy):
        layerscope.explain(log, **keywords)


def test_macs_are_refused_for_a_log_of_several_models(tmp_path):
    path = tmp_path / "bench.log"
    path.write_text("".join(f"{n}  min = 1.00  max = 3.00  avg = 2.00\n" for n in ("one", "two")))
    with pytest.raises(LayerscopeError, match="2 models"):
        layerscope.explain(path, macs="1G")


def test_macs_without_a_chip_give_the_achieved_rate(log):
    assert "100 GFLOP/s" in layerscope.explain(log, macs="1G").notes[0]  # 2 GFLOP in 20 ms


def test_a_flag_that_contradicts_the_log_is_pointed_out(tmp_path):
    log = rknn2_log(tmp_path / "net.log", [conv_row(100)])
    assert "says int8" in layerscope.explain(log, precision="fp16").runs[0].warnings[0]


@pytest.mark.parametrize(("chip", "unit"), [("rk3588", "NPU"), ("jetson-orin-nano", "GPU")])
def test_a_board_s_accelerator_is_no_measure_of_its_cpu(tmp_path, chip, unit):
    log = ncnn_log(tmp_path / "net.log", [("Convolution", "a", 40), ("Convolution", "b", 60)])
    report = layerscope.explain(log, chip=chip, precision="fp16", macs="1G")
    roofline = report.runs[0].roofline
    assert (report.findings, roofline.distance) == ((), None)
    assert f"ran on the CPU, but these rates are for the {unit}" in roofline.doubt


def test_a_tool_that_has_no_npu_is_not_told_to_quantise_for_one(tmp_path):
    (log := tmp_path / "log").write_text("Main run finished. Microseconds per iter: 9000.\n")
    assert not layerscope.explain(log, chip="rk3588", precision="fp16").findings


def test_a_few_rows_on_the_cpu_do_not_make_an_npu_s_log_a_cpu_s(tmp_path):
    report = layerscope.explain(rknn2_log(tmp_path / "net.log", [conv_row(100)]), chip="pi5")
    assert "ran on the NPU" in report.runs[0].roofline.doubt


def test_the_rows_are_held_against_their_own_total_and_runs_are_told_apart(tmp_path):
    (log := tmp_path / "log").write_text(sample("trtexec_name_last.log") * 2)
    text = " ".join(str(layerscope.explain(log)).split())  # rows and total: 1 ms; median: 0.95 ms
    assert "950 µs median, as printed" in text and "Gap none" in text
    assert text.count("Run 2: small.onnx") == 2


def test_a_mish_of_three_rows_is_known_by_their_names(tmp_path):
    parts = [(f"{op}_{op}", "unknown", 100) for op in ("Softplus", "Tanh", "Mul")]
    log = rknn1_log(tmp_path / "log", [("Conv_Conv", "CONVOLUTION", 700), *parts])
    (finding,) = layerscope.explain(log).findings
    assert (finding.max_saving_us, finding.message[-11:]) == (300, "in 1 layer.")


def test_the_command_reads_standard_input_and_saves_what_it_showed(cli, log, tmp_path):
    flags = ["--chip", "RK1808", "--precision", "fp16", "--macs", "0.5G"]
    done = cli("explain", "-", *flags, "--save", tmp_path / "r.json", input=log.read_text())
    assert done.returncode == 0 and "10.0 ms for 500M MACs" in done.stdout
    assert cli("show", tmp_path / "r.json").stdout == done.stdout


@pytest.mark.parametrize("width", [60, 80])
def test_the_answer_fits_the_window(log, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    text = str(layerscope.explain(log, chip="rk1808", precision="fp16", macs="0.5G"))
    assert (
        max(len(line) for line in text.splitlines() if "layerscope optimize" not in line) <= width
    )


def test_without_a_model_nothing_heavy_is_imported(log):
    code = (
        "import sys, layerscope; str(layerscope.explain(sys.argv[1], chip='rk1808'));"
        "print({'numpy', 'onnx', 'onnxruntime', 'torch', 'jinja2', 'psutil'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", code, log], capture_output=True, text=True)
    assert done.stdout == "set()\n"


def test_the_log_s_batch_multiplies_the_macs(tmp_path):
    import onnx.parser

    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        g (float[N,64] x, float[64,32] w) => (float[N,32] y) { y = MatMul(x, w) }""")
    model.graph.initializer.append(onnx.helper.make_tensor("w", 1, (64, 32), [1] * 2048))
    del model.graph.input[1]
    (tmp_path / "log").write_text("Batch: 16\nGPU Compute Time: min = 1 ms, mean = 2 ms\n")
    for given in ({"model": model}, {"macs": 64 * 32}):
        report = layerscope.explain(tmp_path / "log", chip="orin-nano", precision="int8", **given)
        assert report.runs[0].roofline.macs == 16 * 64 * 32


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("OpType CallNumber\nConvExSwish 40 0 0 9000 9000 100.00%\n", "40 convolutions"),
        ("Name  Self CPU  # of Calls\naten::mish  9.000ms  72\n", "72 layers"),
    ],
)
def test_a_finding_counts_the_calls_of_a_summary(tmp_path, text, phrase):
    (tmp_path / "log").write_text(text)
    assert phrase in layerscope.explain(tmp_path / "log").findings[0].message


def test_llama_bench_s_rates_are_shown(tmp_path):
    (tmp_path / "log").write_text("| model | test | t/s |\n| small | tg128 | 41.50 ± 0.10 |\n")
    assert re.search(r"Tokens/s[\s\S]*128 +41\.5", str(layerscope.explain(tmp_path / "log")))
