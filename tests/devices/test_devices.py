"""Uploads, and what is recorded of a device."""

import os
from contextlib import closing
from pathlib import Path

import pytest

from layerscope._devices import connect, uploads
from layerscope._devices.facts import format_temperatures, parse_heat, warn_of_throttling
from layerscope._devices.workspace import Workspace
from tests.devices.parts import job_for, run_folders, run_of, script, stand_in

pytestmark = pytest.mark.usefixtures("home")

ZONE, COOLER = "/sys/class/thermal/thermal_zone", "/sys/class/thermal/cooling_device0"
LIMIT = "/sys/devices/system/cpu/cpufreq/policy4/scaling_max_freq"


@pytest.mark.rig
def test_the_rig_has_a_phone_s_and_a_board_s_commands():
    assert "MIRBSD" in connect("adb").run("echo $KSH_VERSION").text
    assert "toybox" in connect("adb").run("ls --version").text
    assert "BusyBox" in connect("ssh:board").run("ls --help").text


def test_any_name_and_any_bytes_cross_the_link(device, tmp_path, home):
    file = tmp_path / "-a 'b' \"c\"; $(touch d) `e` * \\ 模型\n.bin"
    file.write_bytes(bytes(range(256)) + b"\r\n@layerscope-end 1\n")
    with closing(Workspace(connect(device))) as workspace:
        (path,) = workspace.send(uploads.name_uploads([file]))
        workspace.device.pull(path, tmp_path / "back")
        said = workspace.run(["printf", "%s|", file.name, ""], 60)
    assert (tmp_path / "back").read_bytes() == file.read_bytes()
    assert said.text == f"{file.name}||"
    assert not run_folders(home)


def test_an_upload_is_skipped_only_if_its_content_is_there(remote, tmp_path):
    file = tmp_path / "model"

    def sent(content):
        file.write_bytes(content)
        os.utime(file, (1e9, 1e9))
        with closing(Workspace(connect(remote))) as workspace:
            path = Path(*workspace.send({"model": file}))
        assert path.read_bytes() == content
        return path, path.stat().st_ctime_ns

    first = sent(b"one")
    assert sent(b"two")[0] != first[0]
    assert sent(b"one") == first
    first[0].write_bytes(b"")
    assert sent(b"one") != first


def test_only_the_latest_uploads_stay_and_those_in_use(remote, tmp_path, home, monkeypatch):
    monkeypatch.setattr(uploads, "KEPT", 1)
    (file := tmp_path / "model").write_bytes(b"x")
    with closing(Workspace(connect(remote))) as workspace:
        paths = [workspace.send({name: file})[0] for name in "abc"]
        assert all(map(os.path.exists, paths))
    with closing(Workspace(connect(remote))) as workspace:
        workspace.send({"d": file})
    assert [path.name for path in home.glob("uploads/*/*")] == ["d"]


def test_a_device_that_heats_up_is_warned_of(remote, tmp_path, mount):
    mount("/sys/class")
    (zone := Path(f"{ZONE}0")).mkdir(parents=True)
    (zone / "type").write_text("cpu-1-0-usr\n")
    (zone / "temp").write_text("41500\n")
    stand_in(tmp_path, "benchncnn").chmod(0o755)
    heater = script(tmp_path / "heater", f'echo 86000 >{zone}/temp; "${{0%/*}}/benchncnn" "$@"')
    run = run_of(job_for(tmp_path, "ncnn", remote, heater))
    assert run.environment["temperature before"] == "41.5 °C"
    assert run.environment["temperature after"] == "86.0 °C"
    assert any("throttling: it reached 86 °C" in warning for warning in run.warnings)


def zones(**readings):
    return {
        f"{ZONE}{number}/{key}": value
        for number, (kind, reading) in enumerate(readings.items())
        for key, value in (("type", kind.replace("_", "-")), ("temp", str(reading)))
    }


@pytest.mark.parametrize(
    ("found", "shown"),
    [
        (zones(cpu_0=45000, cpu_1=52300, pmic=99000, soc=100, cpu_trip=95000), "52.3 °C"),
        (zones(soc_thermal=61000, cpu_off=-273000), "61.0 °C"),
        (zones(tsens_tz_sensor0=385), "38.5 °C"),
        ({"temperature": "312"}, "31.2 °C (battery)"),
        ({}, None),
    ],
)
def test_the_temperature_is_the_processor_s_hottest(found, shown):
    heat = parse_heat(found)
    assert format_temperatures(heat, heat).get("temperature after") == shown
    assert not warn_of_throttling(heat, heat)


@pytest.mark.parametrize(
    ("after", "sign"),
    [
        ({LIMIT: "1800000"}, "clock limit fell"),
        ({"Thermal Status": "2"}, "Android reports"),
        ({f"{COOLER}/type": "cpufreq-cpu4", f"{COOLER}/cur_state": "3"}, "cooling the CPU"),
        ({f"{COOLER}/type": "pwm-fan", f"{COOLER}/cur_state": "3"}, None),
        ({"/sys/devices/platform/soc//get_throttled": "50005"}, "firmware"),
        ({"/sys/devices/platform/soc//get_throttled": "50000"}, None),
        ({LIMIT: "2400000", "Thermal Status": "0"}, None),
    ],
)
def test_signs_of_throttling(after, sign):
    warnings = warn_of_throttling(parse_heat({LIMIT: "2400000"}), parse_heat(after))
    assert [sign in warning for warning in warnings] == ([True] if sign else [])


@pytest.mark.parametrize("line_end", [r"\r", r"\r\r"])
def test_a_client_that_adds_carriage_returns(line_end, home):
    """adb does so on Windows, and an old device's terminal adds another."""
    device = connect("cpu")
    device.client = ("sh", "-c", f"sh -c \"$0\" | sed -u 's/$/{line_end}/'")
    with closing(Workspace(device)) as workspace:
        assert Path(workspace.folder).parent == home
        reply = workspace.run(["sh", "-c", "echo a; echo b; exit 7"], 10)
    assert (reply.status, reply.text) == (7, "a\nb\n")


def test_binary_data_keeps_its_last_carriage_return(tmp_path):
    (tmp_path / "a").write_bytes(b"\r\n\r")
    connect("cpu").pull(str(tmp_path / "a"), tmp_path / "b")
    assert (tmp_path / "b").read_bytes() == b"\r\n\r"
