import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

collect_ignore_glob = [] if find_spec("paddle") else ["*.py"]


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """`saved[".json"]` and `saved[".pdmodel"]` are folders with every model of `nets.SAVED`.

    Paddle 3 can write few operators in the legacy format, so `legacy/` holds the other models
    as the same script saves them under Paddle 2.6.2, less their call stacks.
    """
    folders = {}
    for suffix, pir, names in ((".json", "1", []), (".pdmodel", "0", ["resnet", "marked"])):
        folders[suffix] = tmp_path_factory.mktemp("paddle")
        done = subprocess.run(
            [sys.executable, "-m", "tests.readers.paddle.nets", folders[suffix], *names],
            env={**os.environ, "FLAGS_enable_pir_api": pir},  # read once, on import
            cwd=Path(__file__).parents[3],
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
    shutil.copytree(Path(__file__).with_name("legacy"), folders[".pdmodel"], dirs_exist_ok=True)
    return folders
