import subprocess
import sys

import pytest

from layerscope._base.shell import join_command, split_command
from layerscope._cli.console import expand_patterns
from tests.logs.forms import SAMPLES


@pytest.mark.parametrize("encoding", ["gbk", "ascii"])
def test_units_survive_an_encoding_without_the_micro_sign(monkeypatch, encoding):
    monkeypatch.setenv("PYTHONIOENCODING", encoding)
    command = [sys.executable, "-m", "layerscope", "explain", SAMPLES / "rknn1_device.log"]
    printed = subprocess.run(command, capture_output=True, check=True).stdout
    assert b"700 us" in printed and b"?s" not in printed and b"??" not in printed


def test_only_patterns_of_files_are_expanded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("b.onnx", "a.onnx"):
        (tmp_path / name).touch()
    kept = ["*.pt2", "torchvision:resnet*", "--keep-float", "*.onnx", "*"]
    assert expand_patterns(["*.onnx", *kept]) == ["a.onnx", "b.onnx", *kept]


def test_windows_commands_keep_their_backslashes(monkeypatch):
    words = [r"C:\Program Files\clang.exe", r"--sysroot=C:\ndk"]
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        command = join_command(words)
        assert split_command(command) == words
    assert command == r'"C:\Program Files\clang.exe" --sysroot=C:\ndk'
