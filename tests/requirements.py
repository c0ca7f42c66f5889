"""Prints the base install's requirements. With --oldest, each is pinned to its declared minimum."""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads(Path(__file__).parents[1].joinpath("pyproject.toml").read_text("utf-8"))
for requirement in project["project"]["dependencies"]:
    print(requirement.replace(">=", "==") if "--oldest" in sys.argv else requirement)
