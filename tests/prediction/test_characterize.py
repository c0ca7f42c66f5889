"""`characterize` with a few of its networks. Other tests may keep the machine busy meanwhile."""

import json
from dataclasses import replace

import pytest

import layerscope
from layerscope import LayerscopeError
from layerscope._base.errors import RunError
from layerscope._measure.characterization import timing
from layerscope._measure.latency import Measurement
from layerscope._records import Latency
from layerscope._sessions.job import plan_run
from tests.prediction.parts import NETWORKS, shorten_characterize


def test_it_resumes_and_its_profile_predicts(tmp_path, monkeypatch):
    shorten_characterize(monkeypatch)
    output, timed, time_kernels = tmp_path / "board.json", [], timing._time_kernels

    def interrupt_once(job):
        timed.append(job.loaded.name)
        if len(timed) == 3:
            raise KeyboardInterrupt
        return time_kernels(job)

    monkeypatch.setattr(timing, "_time_kernels", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        layerscope.characterize(output, threads=1)
    assert not output.exists()
    report = layerscope.characterize(output, threads=1)
    assert timed == [*NETWORKS[:3], *NETWORKS[2:]]
    assert [file.name for file in tmp_path.iterdir()] == ["board.json"]
    saved = json.loads(output.read_bytes())
    assert (saved["version"], saved["runtime"], saved["threads"]) == (1, "onnxruntime", 1)
    assert [row["network"] for row in saved["measurements"]] == NETWORKS
    assert "relu after convolution" in saved["fused"]  # as ONNX Runtime's documentation says
    assert "board.json predicts times on board" in " ".join(str(report).split())
    model = layerscope.summary("torchvision:resnet18", chip=output).models[0]
    assert model.prediction.low_us < model.prediction.latency_us
    assert model.prediction.latency_us == pytest.approx(model.layers[0].predicted_us)


@pytest.fixture
def device(monkeypatch):
    """A stand-in for the clock, with no kernels. A state for each measurement may be given."""
    states = []

    def measure(jobs, schedule, share=False):
        state = states.pop(0) if states and share else {}
        slowdown = state.pop("slowdown", 1)
        runs = [
            replace(plan_run(job), latency_us=Latency(1000 * slowdown), **state) for job in jobs
        ]
        return list(map(Measurement, runs))

    names = [f"perceptron-{variant}" for variant in range(12)]
    monkeypatch.setattr(
        "layerscope._measure.characterization.networks.list_networks", lambda: names
    )
    monkeypatch.setattr(timing, "measure", measure)
    monkeypatch.setattr(timing, "_time_kernels", lambda job: ())
    return states


def test_a_busy_moment_is_reported_and_measured_again(device, tmp_path):
    device += [{}, {"noisy": True}, {"slowdown": 3}, {"error": "Unsupported operator."}]
    report = layerscope.characterize(tmp_path / "board.json")
    rows = json.loads((tmp_path / "board.json").read_bytes())["measurements"]
    assert [row["samples_us"] for row in rows] == [[1000]] * 11
    assert "busy or noisy during 2 measurements" in report.warnings[0]
    assert "perceptron-3: Unsupported operator." in report.warnings[1]
    assert "only whole times were fitted" in " ".join(report.notes)


def test_a_busy_device_is_not_recorded(device, tmp_path):
    (tmp_path / "board.json").write_text("the old profile")
    device += [{}, {}] + [{"noisy": True} for _ in range(8)]
    with pytest.raises(RunError, match=r"is busy.*2 networks are kept"):
        layerscope.characterize(tmp_path / "board.json", threads=1)
    assert (tmp_path / "board.json").read_text() == "the old profile"
    other = layerscope.characterize(tmp_path / "board.json", threads=2)
    assert "earlier run" not in " ".join(other.notes)


def test_too_short_a_time_is_reported(device, tmp_path):
    with pytest.raises(RunError, match="Raise --time-limit"):
        layerscope.characterize(tmp_path / "board.json", time_limit=1e-6)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("board.txt", {}, "Give -o board.json"),
        ("missing/board.json", {}, "create the folder"),
        ("board.json", {"time_limit": 0}, "--time-limit takes"),
        ("board.json", {"runtime": "onxx"}, "is not a runtime"),
    ],
)
def test_bad_options_are_refused_at_once(name, options, message, tmp_path):
    with pytest.raises(LayerscopeError, match=message):
        layerscope.characterize(tmp_path / name, **options)
