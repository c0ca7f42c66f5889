"""Times the HTML page of a flat model of 20,000 operators, against the page before the graph view.

    python benchmarks/page.py

It needs Chromium on the PATH, and the baseline commit in this copy of the repository.
"""

import io
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import onnx
from onnx import helper, numpy_helper
from playwright.sync_api import sync_playwright

import layerscope

BASELINE = "0688802"
OPERATORS, REPEATS = 20_000, 9
LOAD_MS = """() => {
    const [entry] = performance.getEntriesByType("navigation");
    const start = performance.now();
    document.body.getBoundingClientRect();  // finishes any layout that is still due
    return entry.loadEventStart - entry.responseStart + performance.now() - start;
}"""
OPEN_MS = """() => {
    const start = performance.now();
    document.querySelector(".node.group").click();
    document.body.getBoundingClientRect();
    return performance.now() - start;
}"""


def flat_model() -> onnx.ModelProto:
    nodes = [
        helper.make_node("MatMul", [f"t{n}", "w"], [f"t{n + 1}"], name=f"op{n}")
        for n in range(OPERATORS)
    ]
    first, last = (
        [helper.make_tensor_value_info(f"t{n}", onnx.TensorProto.FLOAT, [1, 2])]
        for n in (0, OPERATORS)
    )
    weight = numpy_helper.from_array(np.eye(2, dtype=np.float32), "w")
    graph = helper.make_graph(nodes, "flat", first, last, [weight])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def write_pages(folder: Path) -> None:
    report = layerscope.summary(flat_model())
    report.save(folder / "new.html")
    report.save(folder / "report.json")
    archive = subprocess.check_output(
        ["git", "archive", BASELINE, "src"], cwd=Path(__file__).parents[1]
    )
    with tarfile.open(fileobj=io.BytesIO(archive)) as source:
        source.extractall(folder, filter="data")
    code = "import layerscope; layerscope.load('report.json').save('old.html')"
    environment = os.environ | {"PYTHONPATH": str(folder / "src")}
    subprocess.run([sys.executable, "-c", code], cwd=folder, env=environment, check=True)


def main() -> None:
    times: dict[str, list[float]] = {"old": [], "new": [], "open": []}
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        write_pages(Path(folder))
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for name in ("old", "new") * REPEATS:
            page = browser.new_page()
            page.goto(Path(folder, f"{name}.html").as_uri())
            times[name].append(page.evaluate(LOAD_MS))
            if name == "new":
                times["open"].append(page.evaluate(OPEN_MS))
            page.close()
    old = median(times["old"])
    for what, name in (("load the page", "new"), ("open a group", "open")):
        ours = median(times[name])
        verdict = "met" if ours <= old else "MISSED"
        print(f"{what:<16}{ours:6.0f} ms / {old:.0f} ms = {ours / old:.2f}x, target 1x: {verdict}")


if __name__ == "__main__":
    main()
