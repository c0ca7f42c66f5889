"""The trained models and their data, which `real-models` downloads on first use."""

import os
import subprocess
import sys
from pathlib import Path

_DEFAULT = Path.home() / ".cache" / "layerscope-benchmarks" / "seed0"


def models_folder(seed: int = 0) -> Path:
    """Return the folder `LAYERSCOPE_MODELS`. Data from another seed is beside it, in `seedN`."""
    folder = Path(os.environ.get("LAYERSCOPE_MODELS") or _DEFAULT)
    if seed:
        folder = folder.with_name(f"seed{seed}")
    if not (folder / "silero.npz").exists():  # the last file that the script writes
        script = Path(__file__).with_name("real-models")
        subprocess.run([sys.executable, script, folder, str(seed)], check=True)
    return folder
