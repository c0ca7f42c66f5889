"""Times `layerscope.summary` of built PyTorch models against `thop.profile`.

python benchmarks/count_pytorch.py

It needs the package ultralytics-thop. The two take turns, and each figure is a median.
"""

import compileall
import gc
import statistics
import subprocess
import sys
import time

import thop
import torch
import torchvision

import layerscope

ROWS = (  # model, batch, rounds, target
    ("resnet50", 1, 21, 0.5),
    ("vit_b_16", 1, 9, 0.5),
    ("resnet50", 16, 5, 0.05),
    ("mobilenet_v3_large", 1, 41, 0.7),
)
FIRST_CALL_ROUNDS = 5
TOOLS = {
    "layerscope": lambda model, x: layerscope.summary(model, x),
    "thop": lambda model, x: thop.profile(model, (x,), verbose=False),
}


def built(name: str, batch: int) -> tuple[torch.nn.Module, torch.Tensor]:
    return torchvision.models.get_model(name).eval(), torch.randn(batch, 3, 224, 224)


def seconds(tool: str, model: torch.nn.Module, x: torch.Tensor) -> float:
    start = time.perf_counter()
    TOOLS[tool](model, x)
    return time.perf_counter() - start


def first_call(tool: str) -> float:
    """In a new process, which includes the modules that layerscope imports on first use."""
    return float(subprocess.check_output([sys.executable, __file__, tool]))


def report(work: str, rounds: list[list[float]], target: float) -> None:
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    verdict = "met" if ours / theirs <= target else "MISSED"
    print(
        f"{work:<32}{ours * 1e3:>9.1f} ms{theirs * 1e3:>9.1f} ms"
        f"{ours / theirs:>8.3f}x{target:>7}x  {verdict}"
    )


def main() -> None:
    print(f"{'Work':<32}{'layerscope':>12}{'thop':>12}{'Ratio':>9}{'Target':>8}")
    for name, batch, count, target in ROWS:
        model, x = built(name, batch)
        rounds = [[seconds(tool, model, x) for tool in TOOLS] for _ in range(count + 1)]
        report(f"{name}, batch {batch}", rounds[1:], target)
    compileall.compile_dir(layerscope.__path__[0], quiet=2)  # as pip does, and did for thop
    rounds = [[first_call(tool) for tool in TOOLS] for _ in range(FIRST_CALL_ROUNDS)]
    report("resnet50, first call", rounds, 1.0)


if __name__ == "__main__":
    if sys.argv[1:]:
        work = built("resnet50", 1)
        gc.collect()  # importing torch leaves a full collection due, which either tool may set off
        print(seconds(sys.argv[1], *work))
    else:
        main()
