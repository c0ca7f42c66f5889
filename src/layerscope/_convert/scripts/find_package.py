"""Says which install of a package an interpreter has, without importing it."""

import json
import os
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

if __name__ == "__main__":
    spec = find_spec(json.loads(Path("request.json").read_bytes())["package"])
    found = None
    if spec:
        place = spec.origin or next(iter(spec.submodule_search_locations or ()))
        installed = sorted(f"{one.metadata['Name']} {one.version}" for one in distributions())
        found = [place, os.path.getmtime(place), installed]
    Path("answer.json").write_text(json.dumps({"found": found}))
