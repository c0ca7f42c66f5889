"""Our C runner: its build, and its answers beside those of the onnxruntime wheel."""

import json
import os
import platform
import shutil
import sys
import zipfile

import numpy as np
import onnxruntime
import pytest

import layerscope
from layerscope import _readers, _runtimes
from layerscope._api.build_runner import build_runner
from layerscope._request import Source, Target, parse_inputs
from layerscope._sessions.opening import open_session
from layerscope._sessions.session import NoOutputsError
from tests.devices.parts import need, parsed, run_folders, script

pytestmark = pytest.mark.usefixtures("home")

RESNET18_MACS = 1_814_073_344  # as torchvision publishes it
EM_AARCH64 = (183).to_bytes(2, "little")


def outputs_of(model, feeds, runner, folder, device="cpu"):
    loaded = _readers.load(Source(model, parse_inputs(feeds)), run=True)
    job = _runtimes.prepare(loaded, Target("onnxruntime", device, runner=runner), folder)
    with open_session(job) as session:
        return session.infer()


def test_outputs_of_every_kind_come_back(device, our_runner, tmp_path):
    model = parsed(
        "g (float[2,3] x, int64 k) => (float16[2,3] h, int64 m, bool[2,3] b, seq(float[2,3]) s) {"
        "h = Cast<to=10>(x) m = Add(k, k) n = Neg(x) b = Less(n, x) s = SequenceConstruct(x, n) }",
        tmp_path / "kinds.onnx",
    )
    x = np.asfortranarray(np.arange(-2, 4, dtype=np.float32).reshape(2, 3))
    got = outputs_of(model, {"x": x, "k": np.array(21)}, our_runner, tmp_path, device)
    assert list(got) == ["h", "m", "b", "s[0]", "s[1]"]
    for actual, expected in zip(
        got.values(), [x.astype("float16"), np.array(42), x > 0, x, -x], strict=True
    ):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_text_outputs_are_unknown_rather_than_wrong(our_runner, tmp_path):
    model = parsed("g (float[2] x) => (string[2] y) { y = Cast<to=8>(x) }", tmp_path / "text.onnx")
    with pytest.raises(NoOutputsError, match="text"):
        outputs_of(model, {"x": np.ones(2, np.float32)}, our_runner, tmp_path)


@pytest.mark.parametrize("uses_runner", [True, False])
def test_samples_of_any_size_are_inferred(device, our_runner, uses_runner, tmp_path):
    model = parsed("g (float[n] x, float k) => (float[n] y) { y = Mul(x, k) }", tmp_path / "m.onnx")
    samples = [{"x": np.arange(n, dtype="f"), "k": np.array(n, "f")} for n in (1, 2, 3, 0, 70_001)]
    loaded = _readers.load(Source(model, parse_inputs(samples[1])), run=True)
    how = {"runner": our_runner} if uses_runner else {"python": sys.executable}
    job = _runtimes.prepare(loaded, Target("onnxruntime", device, **how), tmp_path)
    with open_session(job) as session:
        for feeds, outputs in zip(samples, session.infer_each(samples), strict=True):
            np.testing.assert_array_equal(outputs["y"], feeds["x"] * feeds["k"], strict=True)
        next(stopped := session.infer_each(samples))
        stopped.close()
        assert list(session.infer()["y"]) == [0, 2] and len(session.sample(3, False)) == 3


@pytest.mark.rig
def test_adb_s_windows_line_ends_change_nothing(our_runner, net, tmp_path, monkeypatch):
    crlf = f'{shutil.which("adb")} "$@" | {shutil.which("sed")} -u "s/$/\\r/"'
    script(tmp_path / "adb", crlf)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    (run,) = layerscope.profile(net, device="adb", runner=our_runner, runs=3).runs
    assert run.error is None and len(run.samples_us) == 3 and run.kernels
    assert outputs_of(net, None, our_runner, tmp_path, "adb")["y"].shape == (1, 16, 28, 28)


def test_it_gives_samples_memory_and_layers(device, our_runner, net, home):
    (run,) = layerscope.profile(net, device=device, runner=our_runner, runs=25, threads=1).runs
    assert (run.error, len(run.samples_us), run.threads) == (None, 25, 1)
    assert run.environment["onnxruntime"] == onnxruntime.__version__
    assert run.load_us > 0 and run.first_run_us > 0 and run.peak_memory_bytes > 2**20
    assert sum(kernel.macs or 0 for kernel in run.kernels) == 16 * 9 * (3 * 30**2 + 16 * 28**2)
    assert not run_folders(home)


def test_the_runtime_s_own_complaint_is_passed_on(our_runner, tmp_path):
    model = parsed(
        "g (float[2] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }", tmp_path / "bad.onnx"
    )
    feeds = {"x": np.ones(2, np.float32), "i": np.array([7])}
    assert "out of data bounds" in layerscope.bench(model, feeds, runner=our_runner).runs[0].error


def test_a_missing_library_is_named(our_runner, net, tmp_path):
    (run,) = layerscope.bench(net, runner=shutil.copy(our_runner, tmp_path / "renamed")).runs
    assert "libonnxruntime.so" in run.error and "libraries beside it" in run.error


@pytest.mark.rig
def test_resnet18_over_adb_and_ssh(cli, headers, library, tmp_path, monkeypatch):
    """The phone finds the built runner unasked; the board uses its Python."""
    monkeypatch.setenv("LAYERSCOPE_CACHE", str(tmp_path))
    assert cli("build-runner", headers, library).returncode == 0
    model = {"input": "1x3x224x224", "runtime": "onnxruntime", "runs": 3, "warmup": 1}
    places = {"adb": {}, "ssh:board": {"python": sys.executable}}
    for device, options in places.items():
        report = layerscope.profile("torchvision:resnet18", device=device, **model, **options)
        (run,) = report.runs
        assert (run.error, len(run.samples_us)) == (None, 3)
        assert [check.passed for check in report.checks] == [True]
        assert sum(kernel.macs or 0 for kernel in run.kernels) == RESNET18_MACS
        assert any("layer4.1.conv2" in kernel.layers for kernel in run.kernels)
        assert run.environment["abi"] and ("runner" in run.environment) == (device == "adb")
    flags = [word for key, value in model.items() for word in (f"--{key}", value)]
    done = cli("bench", "torchvision:resnet18", *flags, "--device=adb,ssh:board", "--format=json")
    report = json.loads(done.stdout)
    assert done.returncode == 0 and [check["passed"] for check in report["checks"]] == [True, True]
    assert report["runs"][0]["environment"]["model"] == "rig"
    assert all(run["peak_memory_bytes"] > 11_689_512 * 4 for run in report["runs"])


@pytest.mark.rig
def test_a_phone_with_no_runner_says_how_to_build_one(net, tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERSCOPE_CACHE", str(tmp_path))
    assert "layerscope build-runner" in layerscope.bench(net, device="adb").runs[0].error


@pytest.fixture
def cross_compiler():
    need(shutil.which("aarch64-linux-gnu-gcc"), "there is no aarch64-linux-gnu-gcc")
    return "aarch64-linux-gnu-gcc -Wall -Wextra -Werror"


def test_it_compiles_for_aarch64(cli, headers, library, cross_compiler, tmp_path):
    done = cli("build-runner", headers, library, "-o", tmp_path, env={"CC": cross_compiler})
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "layerscope-ort-runner").read_bytes()[18:20] == EM_AARCH64
    assert ("must have its own" in done.stderr) == (platform.machine() != "aarch64")


def test_an_aar_builds_with_the_ndk(headers, cross_compiler, tmp_path, monkeypatch):
    """The NDK is a script that checks the target, and the AAR has the official one's layout."""
    (tools := tmp_path / "ndk/toolchains/llvm/prebuilt/linux-x86_64/bin").mkdir(parents=True)
    check = '[ "$1" = --target=aarch64-linux-android24 ] && shift'
    check += ' && echo "$@" | grep -q max-page-size=16384'
    script(tools / "clang", f'{check} && exec {cross_compiler} "$@"')
    libraries = {"arm64-v8a": EM_AARCH64, "armeabi-v7a": b"\x28\0", "x86_64": b"\x3e\0"}
    with zipfile.ZipFile(aar := tmp_path / "onnxruntime-android.aar", "w") as archive:
        for header in next(headers.rglob("onnxruntime_c_api.h")).parent.glob("*.h"):
            archive.write(header, f"headers/{header.name}")
        for abi, machine in libraries.items():
            archive.writestr(f"jni/{abi}/libonnxruntime.so", b"\x7fELF" + bytes(14) + machine)
    for name in ("CC", "ANDROID_NDK", "ANDROID_NDK_HOME", "ANDROID_NDK_ROOT"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(layerscope.LayerscopeError, match="Set ANDROID_NDK"):
        build_runner([aar])
    monkeypatch.setenv("ANDROID_NDK", str(tmp_path / "ndk"))
    built = build_runner([aar], output=tmp_path / "out")
    assert built.runner.read_bytes()[18:20] == built.library.read_bytes()[18:20] == EM_AARCH64


def test_bad_sources_are_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "false")
    (tmp_path / "notes.txt").write_text("no archive")
    for name, message in {
        "": "no onnxruntime_c_api.h",
        "notes.txt": "neither",
        "x": "exist",
    }.items():
        with pytest.raises(layerscope.LayerscopeError, match=message):
            build_runner([tmp_path / name])
    (tmp_path / "onnxruntime_c_api.h").write_text("")
    with pytest.raises(layerscope.LayerscopeError, match="false could not build"):
        build_runner([tmp_path])
