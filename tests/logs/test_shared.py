"""Real logs from outside the project, against the figures that their index gives."""

import json
from collections import Counter

import pytest

from layerscope._logs import parse_text, read_log
from tests.logs.forms import FOR_ANY_LOG, FOR_PRINTED_LOGS, essence


@pytest.fixture(scope="module")
def logs(shared):
    index = json.loads((shared / "logs/index.json").read_text(encoding="utf-8"))
    return [(entry, read_log(shared / "logs" / entry["path"])) for entry in index]


@pytest.fixture(scope="module")
def more_logs(shared):
    index = json.loads((shared / "more-logs/index.json").read_text(encoding="utf-8"))
    return [(entry, read_log(shared / "more-logs" / entry["path"])) for entry in index]


def figures(runs):
    """What the index may state, under its keys."""
    run, by_op = runs[0], Counter()
    for row in run.kernels or run.op_totals:
        by_op[row.op] += row.time_us or 0
    slowest = max(run.kernels, key=lambda one: one.time_us or one.cycles or 0, default=None)
    top, time = by_op.most_common(1)[0] if by_op else (None, None)
    return {
        "layers": len(run.kernels),
        "layer_sum_us": run.kernel_sum_us,
        "layer_sum_cycles": sum(one.cycles or 0 for one in run.kernels),
        "reported_total_us": run.reported_total_us,
        "top_op": top,
        "top_op_share": time and round(time / by_op.total(), 4),
        "slowest_layer": slowest and slowest.name,
        "cpu_us": sum(one.time_us or 0 for one in run.kernels if one.unit == "CPU"),
        "wall_clock_avg_us": run.latency_us.mean,
        "summary_rows": len(runs),
        "first_model_avg_us": [run.model, run.reported_total_us],
        "concise_dispatch_sum_us": sum(one.time_us for one in run.op_totals),
        "concise_called_times_sum": sum(one.count or 0 for one in run.op_totals),
        "op_type_sum_us": sum(one.time_us for one in run.op_totals),
        "cl_avg_sum_us": sum(one.details.get("gpu_us", 0) for one in run.kernels),
    }


def test_every_log_matches_the_index(logs):
    wrong = []
    for entry, runs in logs:
        assert {run.runtime for run in runs} == {entry["format"]}
        assert len(runs) == entry["expected"].get("summary_rows", 1)
        for key, found in figures(runs).items():
            expected = entry["expected"].get(key)
            close = (
                pytest.approx(expected, rel=1e-5) if isinstance(expected, int | float) else expected
            )
            if expected is not None and found != close:
                wrong.append((entry["path"], key, expected, found))
    assert wrong == []


def test_every_further_log_matches_its_index(more_logs):
    """Where a page has several runs, this index describes the last one that has rows."""
    wrong = []
    for entry, runs in more_logs:
        run = max(reversed(runs), key=lambda run: bool(run.kernels or run.op_totals))
        speeds = filter(None, (run.generation for run in runs))
        found = figures([run]) | {
            "runs": len(runs),
            "run_means_us": [run.reported_total_us for run in runs],
            "summary_rows": len(run.op_totals),
            "summary_sum_us": sum(total.time_us for total in run.op_totals),
            "first_run_summary_sum_us": sum(total.time_us for total in runs[0].op_totals),
            "silu_convolutions": run.op_totals and run.op_totals[0].count,
            "samples": len(run.samples_us),
            "compute_median_us": run.latency_us.median,
            "macs": sum(kernel.macs or 0 for kernel in run.kernels),
            "tokens_per_s": {
                f"pp{s.prompt_tokens}" if s.prompt_tokens else f"tg{s.new_tokens}": s.tokens_per_s
                for s in speeds
            },
        }
        assert any(run.partial for run in runs) != entry["complete"], entry["path"]
        for key, expected in entry["expected"].items():
            if key == "accelerator_us":
                assert f"({expected:,} µs)" in run.notes[0]
            elif expected is not None and key not in ("events", "printed_rows"):
                close = expected if isinstance(expected, str) else pytest.approx(expected, rel=1e-5)
                wrong += [(entry["path"], key, found[key])] * (found[key] != close)
    assert wrong == []


def test_figures_that_a_log_lacks_are_not_made_up(logs):
    for entry, runs in logs:
        expected, run = entry["expected"], runs[0]
        if expected["layer_sum_us"] is None:
            assert run.kernel_sum_us is None
        if expected["reported_total_us"] is None and "summary_rows" not in expected:
            assert run.reported_total_us is None
        if run.kernel_sum_us is None and run.total_us is None and not run.op_totals:
            assert "no times here" in run.notes[0]


def test_whole_logs_raise_no_doubt_and_cut_ones_do(logs):
    for entry, runs in logs:
        if entry["complete"]:
            assert not any(run.partial or run.warnings for run in runs), entry["path"]
        elif runs[0].kernels and entry["format"] != "ncnn":
            assert runs[0].partial, entry["path"]


def test_the_forum_log(shared):
    (run,) = read_log(shared / "logs/rknn1/yolov4_fp16_forum.log")
    times, counts = Counter(), Counter()
    for one in run.kernels:
        times[one.function or one.kind] += one.time_us
        counts[one.function or one.kind] += 1
    assert (len(run.kernels), run.kernel_sum_us) == (245, 3_542_149)
    shares = [
        round(100 * times[key] / times.total(), 1) for key in ("convolution", "mish", "pooling")
    ]
    assert shares == [75.6, 19.3, 3.6]
    assert (counts["mish"], times["mish"], counts["elementwise"]) == (72, 684_552, 23)


def test_the_forum_log_in_every_form(shared):
    text = (shared / "logs/rknn1/yolov4_fp16_forum.log").read_text(encoding="utf-8")
    clean = essence(parse_text(text, "log"))
    for form, change in (FOR_ANY_LOG | FOR_PRINTED_LOGS).items():
        assert essence(parse_text(change(text), "log")) == clean, form
