"""Each fault gives a clear error, costs no other row, and leaves nothing on the device."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import psutil
import pytest

import layerscope
from layerscope._base.errors import RunError
from layerscope._devices import workspace
from layerscope._measure.latency import measure
from layerscope._request import Schedule
from tests.devices.parts import (
    eventually,
    is_running,
    job_for,
    run_folders,
    run_of,
    script,
    stand_in,
)

pytestmark = pytest.mark.usefixtures("home")


class Hang:
    """A runner that never ends and ignores signals. One child leaves its group, one its files."""

    def __init__(self, folder, name="hang"):
        self._file = folder / "pids"
        self.runner = script(
            folder / name,
            "# layerscope-ort-runner\n"
            * (name == "ours")
            + "trap '' HUP INT TERM PIPE; setsid sleep 600 & a=$!; sleep 600 9<&- &\n"
            f"echo $$ $a $! >'{self._file}'; wait",
        )

    def pids(self):
        assert eventually(lambda: self._file.exists() and self._file.read_text())
        return list(map(int, self._file.read_text().split()))

    def is_gone(self, home):
        return eventually(lambda: not any(map(is_running, self.pids())) and not run_folders(home))


def test_a_hang_times_out_and_the_other_row_stands(device, tmp_path, home):
    hang = Hang(tmp_path)
    runners = (hang.runner, stand_in(tmp_path, "benchncnn"))
    jobs = [job_for(tmp_path, "ncnn", device, runner) for runner in runners]
    hung, sound = (one.run for one in measure(jobs, Schedule(runs=2, timeout=4)))
    assert "Timed out after 4 s" in hung.error and sound.total_us == 10_000
    assert not any(map(is_running, hang.pids())) and not run_folders(home)


def test_a_hang_of_a_served_program_times_out(device, net, tmp_path, home):
    hang = Hang(tmp_path, "ours")
    (run,) = layerscope.bench(net, device=device, runner=hang.runner, timeout=3).runs
    assert "Timed out after 3 s" in run.error
    assert not any(map(is_running, hang.pids())) and not run_folders(home)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kill -SEGV $$", "crashed with SIGSEGV"),
        ("echo bad magic >&2; exit 255", "exit status 255 (bad magic)"),
        ("echo hello", "printed no time for the model (hello)"),
        ("./absent", "can't be started"),
    ],
)
def test_a_program_that_fails_is_quoted(device, tmp_path, home, text, message):
    run = run_of(job_for(tmp_path, "ncnn", device, script(tmp_path / "tool", text)))
    assert message in run.error and run.total_us is None
    assert not run_folders(home)


def test_a_served_program_s_crash_is_named(device, net, tmp_path):
    runner = script(tmp_path / "ours", "# layerscope-ort-runner\nkill -ABRT $$")
    (run,) = layerscope.bench(net, device=device, runner=runner).runs
    assert "crashed with SIGABRT" in run.error


@pytest.mark.parametrize(
    ("machine", "loader", "message"),
    [(243, b"", "built for riscv"), (None, b"/system/bin/linker64", "has no /system/bin/linker64")],
)
def test_a_binary_for_another_abi_is_not_run(device, tmp_path, machine, loader, message):
    with open(sys.executable, "rb") as native:
        head = native.read(20)
    code = machine.to_bytes(2, "little") if machine else head[18:]
    (tmp_path / "tool").write_bytes(head[:18] + code + b"\0" + loader + b"\0")
    assert message in run_of(job_for(tmp_path, "ncnn", device, tmp_path / "tool")).error


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "killed"])
def test_nothing_outlives_the_command(remote, net, tmp_path, home, number):
    hang = Hang(tmp_path)
    command = [sys.executable, "-m", "layerscope", "bench", net, "--device", remote]
    process = subprocess.Popen([*command, "--runner", hang.runner], start_new_session=True)
    hang.pids()
    os.killpg(process.pid, number)
    assert process.wait(60) == (130 if number == signal.SIGINT else -number)
    assert hang.is_gone(home)


def clients():
    return [one for one in psutil.Process().children() if one.name() in ("ssh", "adb")]


@pytest.mark.parametrize("kind", ["hang", "ours"])
def test_a_lost_link_is_named_and_the_device_cleans_up(remote, net, tmp_path, home, kind):
    hang = Hang(tmp_path, kind)
    with ThreadPoolExecutor() as pool:
        report = pool.submit(layerscope.bench, net, device=remote, runner=hang.runner, timeout=60)
        hang.pids()
        if remote == "adb":
            subprocess.run(["adb", "disconnect"], check=True)
        else:
            for client in clients():
                client.kill()
    try:
        assert "was lost" in report.result().runs[0].error
        assert hang.is_gone(home)
    finally:
        subprocess.run(["adb", "connect", os.environ["ANDROID_SERIAL"]], check=True)


def test_a_link_that_falls_silent_is_given_up_by_the_device(remote, tmp_path, home, monkeypatch):
    monkeypatch.setattr(workspace, "SILENCE_S", 2)
    hang = Hang(tmp_path)
    with ThreadPoolExecutor() as pool:
        run = pool.submit(run_of, job_for(tmp_path, "ncnn", remote, hang.runner), timeout=60)
        first = hang.pids()[0]
        assert not eventually(lambda: not is_running(first), seconds=5)  # heartbeats keep it
        stopped = clients()
        for client in stopped:
            client.suspend()
        gone = hang.is_gone(home)
        for client in stopped:
            client.resume()
    assert gone and "was lost" in run.result().error


def test_a_full_device_keeps_no_part_of_an_upload(remote, tmp_path, home, mount):
    mount(home)
    job = job_for(tmp_path, "ncnn", remote, stand_in(tmp_path, "benchncnn"))
    job.files[0].write_bytes(bytes(2_000_000))
    assert "is full" in run_of(job).error
    assert not run_folders(home) and not list(home.rglob("model.param"))


def test_old_uploads_make_room(remote, tmp_path, home, mount):
    mount(home)
    job = job_for(tmp_path, "ncnn", remote, stand_in(tmp_path, "benchncnn"))
    for filling in (b"a", b"b"):
        job.files[0].write_bytes(filling * 700_000)
        assert run_of(job).error is None


def fake_adb(tmp_path, monkeypatch, listing):
    script(tmp_path / "adb", f"printf 'List of devices attached\\n{listing}\\n'")
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")


@pytest.mark.parametrize(
    ("listing", "name", "message"),
    [
        ("", "adb", "sees no device"),
        ("A1\\tdevice\\nB2\\tdevice", "adb", "A1, B2. Choose one with --device adb:SERIAL"),
        ("A1\\tdevice", "adb:C3", "no device C3"),
        ("A1\\tunauthorized", "adb", "accept the prompt"),
        ("A1\\toffline\\nB2\\tdevice", "adb:A1", "offline"),
        ("A1\\tno permissions (missing udev rules?); see [x]", "adb", "udev rule"),
    ],
)
def test_a_phone_that_is_not_ready(net, tmp_path, monkeypatch, listing, name, message):
    fake_adb(tmp_path, monkeypatch, listing)
    failed, sound = layerscope.bench(net, device=[name, "cpu"], runs=2, warmup=0).runs
    assert message in failed.error and sound.total_us


def test_a_failed_device_exits_3_and_the_other_row_prints(cli, net, tmp_path, monkeypatch):
    fake_adb(tmp_path, monkeypatch, "")
    done = cli("bench", net, "--device", "adb,cpu", "--runs", 2, "--format", "json")
    assert done.returncode == 3 and "Traceback" not in done.stderr
    assert [bool(run["error"]) for run in json.loads(done.stdout)["runs"]] == [True, False]


@pytest.mark.rig
def test_the_real_adb_with_two_devices_and_with_none(net, monkeypatch):
    serial = os.environ["ANDROID_SERIAL"]
    monkeypatch.delenv("ANDROID_SERIAL")
    try:
        subprocess.run(["adb", "connect", serial.replace("127.0.0.1", "127.0.0.2")], check=True)
        assert "more than one" in layerscope.bench(net, device="adb").runs[0].error
        subprocess.run(["adb", "disconnect"], check=True)
        assert "sees no device" in layerscope.bench(net, device="adb").runs[0].error
    finally:
        subprocess.run(["adb", "connect", serial], check=True)


@pytest.mark.rig
def test_an_unknown_host_key_is_not_accepted(net):
    (run,) = layerscope.bench(net, device="ssh:ssh://127.0.0.1:2222", python="absent").runs
    assert "no working absent" in run.error  # the rig's own key is known
    known = os.path.expanduser("~root/.ssh/known_hosts")
    assert known.startswith("/run/board/")
    os.rename(known, f"{known}.aside")
    try:
        (run,) = layerscope.bench(net, device="ssh:board").runs
    finally:
        os.rename(f"{known}.aside", known)
    assert "Host key verification failed" in run.error


@pytest.mark.parametrize("name", ["ssh:-oProxyCommand=x", "adb:-d"])
def test_a_name_that_is_an_option_is_refused(net, name):
    with pytest.raises(layerscope.LayerscopeError, match="starts with '-'"):
        layerscope.bench(net, device=name)


def test_a_device_holds_one_model_at_a_time_and_keeps_the_rows_before_a_fault(tmp_path):
    loaded = []

    def opener(job, timeout):
        name = job.target.device, job.target.threads
        subject = Mock(**{"open.return_value": {}, "finish.return_value": {}})
        subject.warm_up.return_value, subject.sample.return_value = 5.0, [5.0]
        subject.close.side_effect = lambda: loaded.remove(name)
        if job.target.threads == 2:
            subject.sample.side_effect = RunError("lost")
        assert [one for one in loaded if one[0] == name[0]] == []
        loaded.append(name)
        return subject

    jobs = [
        job_for(tmp_path, "ncnn", device, None, threads=threads)
        for device in ("ssh:pi", "adb")
        for threads in (1, 2)
    ]
    runs = [one.run for one in measure(jobs, Schedule(runs=1), opener)]
    assert [(run.latency_us.median, run.error) for run in runs] == [(5, None), (None, "lost")] * 2


def test_jobs_that_share_a_device_take_turns(tmp_path):
    subject = Mock(**{"open.return_value": {}, "finish.return_value": {}})
    subject.warm_up.return_value, subject.sample.return_value = 5.0, [5.0]
    jobs = [job_for(tmp_path, "ncnn", "ssh:pi", None)] * 2
    measure(jobs, Schedule(runs=1), lambda *_: subject, share=True)
    asked = [call[0] for call in subject.method_calls if call[0] in ("open", "sample")]
    assert asked == ["open", "open", "sample", "sample"]
