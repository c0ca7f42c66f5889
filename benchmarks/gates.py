"""How often two saved reports of one model fail a 5% gate, with a busy core beside every other."""

import subprocess
import sys
import tempfile
from itertools import permutations
from pathlib import Path

from compare import convolutions

import layerscope

REPORTS, TARGET = 8, 1 / 20


def bench(model: Path, threads: int, busy: bool) -> layerscope.Report:
    with subprocess.Popen([sys.executable, "-c", f"while {busy}: pass"]) as neighbour:
        try:
            return layerscope.bench(model, threads=threads)
        finally:
            neighbour.kill()


def fails(a: layerscope.Report, b: layerscope.Report) -> bool:
    return not all(
        check.passed for check in layerscope.compare(a, b, max_regression="latency=5%").checks
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model, double = (convolutions(n, Path(folder, f"{n}.onnx")) for n in (10, 20))
        for threads in (1, 2):
            reports = [bench(model, threads, busy=bool(n % 2)) for n in range(REPORTS)]
            failed = [fails(a, b) for a, b in permutations(reports, 2)]
            verdict = "met" if sum(failed) <= TARGET * len(failed) else "MISSED"
            times = [report.runs[0].total_us or 0 for report in reports]
            print(
                f"Threads {threads}: {sum(failed)} of {len(failed)} pairs fail; target 1 in 20: "
                f"{verdict}. The slowest report took {max(times) / min(times):.2f}x the fastest, "
                f"and {sum(report.runs[0].noisy for report in reports)} were called noisy."
            )
            slower = bench(double, threads, busy=False)
            caught = sum(fails(report, slower) for report in reports[::2])
            print(f"  Twice the work fails against {caught} of {REPORTS // 2} reports made alone.")


if __name__ == "__main__":
    main()
