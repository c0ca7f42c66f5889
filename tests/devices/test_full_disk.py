import numpy as np
import pytest

from tests.devices.parts import parsed

pytestmark = pytest.mark.rig  # for a small file system


@pytest.mark.parametrize("command", ["bench", "profile", "optimize -o out.onnx"])
def test_a_full_temporary_folder_is_named(cli, mount, tmp_path, command):
    (scratch := tmp_path / "tmp").mkdir()
    mount(scratch, "256k")
    weights = [("w", np.ones(300_000, np.float32))]
    parsed(
        "g (float[300000] x) => (float[300000] y) { y = Mul(x, w) }", tmp_path / "m.onnx", weights
    )
    done = cli(*command.split(), "m.onnx", env={"TMPDIR": str(scratch)}, cwd=tmp_path)
    assert done.returncode == 3 and f"{scratch} is full" in done.stderr
