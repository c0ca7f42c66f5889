import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import layerscope  # noqa: F401  (switches telemetry off before any test imports a runtime)

sys.modules["openvino_telemetry"] = None
os.environ.pop("COLUMNS", None)  # the width of the terminal must not change what tests read
# A shell starts a background job with Ctrl-C ignored, which child processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["LAYERSCOPE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared():
    """The folder of outside samples beside the checkout. Tests that need it skip without it."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("there is no ../shared folder")
    return folder


@pytest.fixture(scope="session")
def hub_file():
    """Fetches a file from Hugging Face. The test skips where that is out of reach, in CI too."""

    def fetch(repository, name):
        hub = pytest.importorskip("huggingface_hub")
        try:
            return Path(hub.hf_hub_download(repository, name))
        except Exception as error:  # each HTTP client has errors of its own
            pytest.skip(f"the hub is out of reach: {error}")

    return fetch


@pytest.fixture(scope="session")
def cli():
    """Runs the command in a process of its own and returns the CompletedProcess."""

    def run(*arguments, env=None, **options):
        return subprocess.run(
            [sys.executable, "-m", "layerscope", *map(str, arguments)],
            capture_output=True,
            encoding="utf-8",
            env={**os.environ, "COLUMNS": "120", **(env or {})},
            timeout=600,
            **options,
        )

    return run


@pytest.fixture
def onnx_file(tmp_path):
    from tests.runtimes.models import conv_then

    return conv_then(tmp_path / "net.onnx")
