import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import onnx
import psutil
import pytest
import torchvision
from distributed import LocalCluster

import layerscope
from layerscope._measure.sweep import pools
from layerscope._measure.sweep.models import expand_model_names
from layerscope._measure.sweep.store import Store
from layerscope._measure.sweep.task import Task
from tests.models import endless, products

# Each build leaves a line in a log, and the second waits for a file: a sweep can be caught midway.
FACTORY = """
import os, time
from tests.models import products

def build():
    name = os.path.basename(__file__)
    with open("log", "a") as log:
        print(name, time.time(), file=log)
    while name == "b.py" and os.path.exists("hold"):
        time.sleep(0.05)
    if os.path.exists("linger"):
        time.sleep(2)
        with open("log", "a") as log:
            print(name, time.time(), file=log)
    if name == "crash.py":
        os.abort()
    import onnx
    return onnx.load(products(name + ".onnx"))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch, request):
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))
    monkeypatch.chdir(tmp_path)
    for name in ("a", "b", "c", "crash"):
        (tmp_path / f"{name}.py").write_text(FACTORY)
    for width in (8, 16, 32):
        products(tmp_path / f"w{width:02}.onnx", width=width)
    return tmp_path


def built(folder):
    log = folder / "log"
    return [line.split()[0] for line in log.read_text().splitlines()] if log.exists() else []


def test_patterns_and_lists(folder):
    (folder / "list.txt").write_bytes("\ufeff# models\r\nw08.onnx\r\n\r\nw*.onnx\r\n".encode())
    assert expand_model_names(["@list.txt"]) == ["w08.onnx", "w16.onnx", "w32.onnx"]
    assert expand_model_names(["[ab].py:build"]) == ["a.py:build", "b.py:build"]
    assert expand_model_names(["torchvision:resnet?4"]) == ["torchvision:resnet34"]
    classifiers = torchvision.models.list_models(torchvision.models)
    assert expand_model_names(["torchvision:classification/*"]) == [
        f"torchvision:{n}" for n in classifiers
    ]
    with pytest.raises(layerscope.LayerscopeError, match="No model matches"):
        expand_model_names(["none/*.onnx"])


def test_a_list_may_have_quotes_and_comments(folder):
    (folder / "n #1.onnx").touch()
    lines = ['"my nets/a #2.onnx"  # from Explorer', "'b.onnx',", "c#.onnx\t# small", "n #1.onnx"]
    (folder / "list.txt").write_text("\n".join(lines))
    expected = ["my nets/a #2.onnx", "b.onnx", "c#.onnx", "n #1.onnx"]
    assert expand_model_names(["@list.txt"]) == expected


def stored(folder, model, command="summary"):
    task = Task(command, None, model, None, {}, str(folder), 1)
    return Store("kept", [task]), task


def test_a_store_notices_external_data_of_any_name_and_an_emptied_result(folder):
    onnx.save(onnx.load("w32.onnx"), "m.onnx", save_as_external_data=True, location="any.name")
    store, task = stored(folder, "m.onnx")
    store.put(task, layerscope.summary("m.onnx"))
    assert stored(folder, "m.onnx")[0].get(task).models[0].totals.macs == 2 * 32 * 32
    os.utime("any.name", (0, 0))
    assert stored(folder, "m.onnx")[0].get(task) is None
    store.put(task, layerscope.Report("summary"))
    assert store.get(task) is None


def test_a_store_of_the_first_release_is_resumed(folder):
    """The file's name is the one that the first release gave this request."""
    (folder / "kept").mkdir()
    released = Path(__file__).parents[1] / "report/released/schema-1/summary.json"
    (folder / "kept/torchvision-resnet18-a96681f71809d24e.json").write_bytes(released.read_bytes())
    report = layerscope.sweep("torchvision:resnet18", "1x3x224x224", store="kept")
    assert report.notes[0].startswith("1 of 1 results were stored")


def test_a_hang_up_leaves_no_temporary_folder(folder):
    (scratch := folder / "tmp").mkdir()
    endless(folder / "slow.onnx")
    sweep = subprocess.Popen(
        [sys.executable, "-m", "layerscope", "sweep", "bench", "slow.onnx"],
        env={**os.environ, "TMPDIR": str(scratch)},
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    )
    while not any(scratch.rglob("inputs.bin")) and sweep.poll() is None:
        time.sleep(0.05)
    sweep.send_signal(signal.SIGHUP)
    assert (sweep.wait(), list(scratch.glob("layerscope*"))) == (130, [])


def test_a_cluster_that_loses_its_workers_says_so(folder, monkeypatch):
    monkeypatch.setattr(pools, "CONNECT_TIMEOUT_S", 2)
    (folder / "hold").touch()
    with LocalCluster(host="127.0.0.1", n_workers=1, dashboard_address=None) as cluster:

        def lose_worker():
            while not built(folder):
                time.sleep(0.05)
            cluster.scale(0)

        threading.Thread(target=lose_worker, daemon=True).start()
        with pytest.raises(layerscope.LayerscopeError, match="no worker left"):
            layerscope.sweep("b.py:build", scheduler=cluster.scheduler_address)


def test_a_failing_model_is_one_row(folder, cli):
    done = cli("sweep", "crash.py:build", "w*.onnx", "gone.onnx", "-j", 1, "--format", "json")
    assert done.returncode == 3
    crashed, *counted, gone = json.loads(done.stdout)["models"]
    assert [model["totals"]["macs"] for model in counted] == [2 * w * w for w in (8, 16, 32)]
    assert "SIGABRT" in crashed["error"]
    assert "does not exist" in gone["error"]
    assert gone["totals"]["macs"] is None


def test_a_killed_sweep_repeats_no_finished_model(folder, cli):
    (folder / "hold").touch()
    arguments = ["sweep", "[abc].py:build", "-j", "1", "--format", "json"]
    sweep = subprocess.Popen([sys.executable, "-m", "layerscope", *arguments])
    store, deadline = os.path.join(os.environ["LAYERSCOPE_CACHE"], "sweeps"), time.time() + 120
    while not (built(folder) == ["a.py", "b.py"] and os.listdir(store)) and time.time() < deadline:
        time.sleep(0.05)
    children = psutil.Process(sweep.pid).children(recursive=True)
    sweep.kill()
    sweep.wait()
    _, alive = psutil.wait_procs(children, timeout=5)
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []
    (folder / "hold").unlink()
    report = json.loads(cli(*arguments).stdout)
    assert built(folder) == ["a.py", "b.py", "b.py", "c.py"]
    assert [model["totals"]["macs"] for model in report["models"]] == [2 * 64 * 64] * 3
    assert os.listdir(store) == []


def test_a_store_is_reused_until_the_model_or_the_request_changes(folder):
    def macs(input=None):
        report = layerscope.sweep("m.onnx", input, store="kept")
        return report.totals.macs, bool(report.notes)

    products(folder / "m.onnx", batch="N")
    assert [macs(), macs(), macs("2x64")] == [(8192, False), (8192, True), (16384, False)]
    products(folder / "m.onnx", width=8)
    assert macs() == (128, False)
    assert {layerscope.load(path).models[0].name for path in (folder / "kept").iterdir()} == {
        "m.onnx"
    }


def test_bench_rows_have_their_macs(folder):
    endless(folder / "slow.onnx")
    report = layerscope.sweep(["w08.onnx", "slow.onnx"], command="bench", runs=3, timeout=4)
    frame = report.to_dataframe().set_index("model")
    assert frame.macs["w08.onnx"] == 128
    assert frame.median_us["w08.onnx"] > 0
    assert "Timed out" in frame.error["slow.onnx"]


def test_flags_that_would_fail_every_model_are_refused_once(folder):
    for options in ({"runtime": "torch"}, {"command": "bench", "runtime": "nope"}, {"jobs": 0}):
        with pytest.raises(layerscope.LayerscopeError):
            layerscope.sweep("[abc].py:build", **options)
    assert built(folder) == []


def test_on_a_real_cluster_timed_jobs_never_overlap(folder):
    settings = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", **settings) as cluster:
        address = cluster.scheduler_address
        counted = layerscope.sweep(["w*.onnx", "crash.py:build"], scheduler=address)
        (folder / "log").unlink()
        (folder / "linger").touch()
        timed = layerscope.sweep("[ac].py:build", command="bench", runs=5, scheduler=address)
    assert [model.totals.macs for model in counted.models] == [128, 512, 2048, None]
    assert [len(run.samples_us) for run in timed.runs] == [5, 5]
    first, second, third, fourth = built(folder)  # a line at the start and end of each build
    assert (first, third) == (second, fourth)
