"""Models, jobs and runners for the tests of devices."""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest
from onnx import numpy_helper

from layerscope._measure.latency import measure
from layerscope._request import Loaded, Schedule, Source, Target
from layerscope._runtimes import RUNTIMES
from layerscope._sessions.job import Job


def need(condition, reason):
    if not condition:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def parsed(text, path, weights=(), **options):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights)
    for number, node in enumerate(model.graph.node):
        node.name = f"{node.op_type.lower()}{number}"
    onnx.save(model, path, **options)
    return path


def small_net(path):
    """Two convolutions, with the weights in a file of their own."""
    random = np.random.default_rng(0)
    shapes = {"a": (16, 3, 3, 3), "b": (16, 16, 3, 3)}
    return parsed(
        "g (float[1,3,32,32] x) => (float[1,16,28,28] y) "
        "{ c = Conv(x, a) r = Relu(c) y = Conv(r, b) }",
        path,
        [(name, random.random(shape, np.float32)) for name, shape in shapes.items()],
        save_as_external_data=True,
        location="weights 'of' it.data",
    )


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def stand_in(folder, name, **settings):
    """Installs stand_in.py under a vendor's name. `calls` reads what it was asked."""
    settings = {"tool": name, "log": str(folder / "calls.jsonl"), **settings}
    source = Path(__file__).with_name("stand_in.py").read_text()
    (folder / name).write_text(f"#!{sys.executable} -S\n{source}\nmain({settings!r})\n")
    return folder / name


def calls(folder):
    return [json.loads(line) for line in (folder / "calls.jsonl").read_text().splitlines()]


def job_for(folder, runtime, device, runner, feeds=None, options=None, **target):
    """A job whose file is no model, for runners that never read it."""
    file = folder / 'a model\'s; "name".bin'
    file.write_bytes(b"weights")
    return Job(
        RUNTIMES[runtime],
        Loaded("net", runtime, Source(file), path=file),
        Target(runtime, device, runner=runner, **target),
        (file,),
        feeds or {"x": np.zeros((1, 3, 8, 16), np.float32)},
        options=options or {"inputs": {"in0": 0}},
        precision="float32",
    )


def run_of(job, **schedule):
    return measure([job], Schedule(**{"warmup": 2, "runs": 5, **schedule}))[0].run


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return result


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def run_folders(home):
    return list(home.glob("layerscope-run-*"))
