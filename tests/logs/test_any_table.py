"""Tables of no known tool. Each has a 3 ms convolution, a 1.5 ms pool and a 0.5 ms softmax."""

import pytest

from layerscope import LayerscopeError
from layerscope._logs import parse_text
from tests.logs.forms import FOR_ANY_LOG
from tests.logs.test_formats import rows
from tests.logs.test_variants import only_run

EXPECTED = [("conv1", 3000), ("pool1", 1500), ("softmax", 500)]
TABLES = {
    "csv": "name,time_ms\nconv1,3\npool1,1.5\nsoftmax,0.5\n",
    "german csv": "sep=;\nMonday;;\nLayer;Calls;Time [µs]\nconv1;9;3.000,0\npool1;9;1.500,0\n"
    "softmax;9;500,0\n;;\n",
    "quoted": '"Op Name","Shape","avgTimeUs"\n"conv1","1,8","3,000.0"\n"pool1","1,8","1,500.0"\n'
    '"softmax","1,8","500"\n',
    "tabs": "\tNode\tLatency (s)\n0\tconv1\t0.003\n1\tpool1\t1.5e-3\n2\tsoftmax\t0.0005\n",
    "markdown": "| Layer | Time |\n|:--|--:|\n| `conv1` | **3 ms** |\n| pool1 | 1.5ms ± 0.1 |\n"
    "| softmax | 500 µs |\n| **Total** | 5 ms |\n\nIs 5 ms normal, or not?\n",
    "boxes": "┌─────┐\n│ name │ ns │\n├─────┤\n│ conv1 │ 3000000 │\n│ pool1 │ 1500000 │\n"
    "│ softmax │ 500000 │\n└─────┘\n",
    "aligned, with gaps": "Layer name   Params   Min (ms)   Mean (ms)   Time (%)\n"
    "conv1           216        2.9         3.0       60.0\n"
    "pool1                      1.4         1.5       30.0\n"
    "softmax                    0.4         0.5       10.0\n",
    "single spaces": "id name time (ms) mem (MB)\n1 conv1 3.0 7\n2 pool1 1.5 7\n3 softmax 0.5 7\n",
    "chinese": "层名称,耗时(毫秒),占比\nconv1,3,60%\npool1,1.5,30%\nsoftmax,0.5,10%\n合计,5,100%\n",
    "own times": "name,total ms,self ms\nconv1,4,3\npool1,1.5,1.5\nsoftmax,0.5,0.5\n",
    "repeats of the model": "name,calls,total ms,avg ms\nconv1,10,30,3\npool1,10,15,1.5\n"
    "softmax,10,5,0.5\n",
    "calls in one run": "name,calls,avg ms,total ms\nconv1,6,0.5,3\npool1,3,0.5,1.5\n"
    "softmax,1,0.5,0.5\n",
    "only a time per call": "name,calls,avg ms\nconv1,6,0.5\npool1,3,0.5\nsoftmax,1,0.5\n",
    "a row for each output": "Node Name  Time(us)\nconv1  3000\nconv1  3000\npool1  1500\n"
    "softmax  500\nTotal_time  5000\n",
}


@pytest.mark.parametrize("form", TABLES)
def test_each_layout_gives_the_same_rows(form):
    run = only_run(TABLES[form])
    assert rows(run, "name", "time_us") == EXPECTED
    assert rows(run, "kind") == [("convolution",), ("pooling",), ("softmax",)]
    assert (run.runtime, run.warnings) == ("table", ())


@pytest.mark.parametrize("form", ["csv", "markdown", "aligned, with gaps"])
def test_surroundings_and_prefixes_change_nothing(form):
    for name, change in FOR_ANY_LOG.items():
        assert rows(only_run(change(TABLES[form])), "name", "time_us") == EXPECTED, name


def test_a_heading_without_a_unit_asks_for_one():
    text = TABLES["csv"].replace("time_ms", "time")
    with pytest.raises(
        LayerscopeError, match=r'"time" in log does not state its unit.*--time-unit'
    ):
        parse_text(text, "log")
    assert rows(parse_text(text, "log", "ms")[0], "name", "time_us") == EXPECTED
    assert rows(parse_text(text, "log", "cycles")[0], "cycles", "time_us")[0] == (3, None)
    assert parse_text(TABLES["csv"], "log", "us")[0].kernel_sum_us == 5000  # the heading wins
    with pytest.raises(LayerscopeError, match="Can't use --time-unit hours"):
        parse_text(text, "log", "hours")


@pytest.mark.parametrize(
    "text",
    [
        "name,id,time_ms\nconv1,1,3\npool1,2,\nsoftmax,3,0.5\n",
        "name,time_ms\nconv1,3\npool1,1,5\nsoftmax,0.5\n",
        "name,time_ms\nconv1,3\nsoftmax,0.5\npool1,1,5\n",
        "name,time_ms\nconv1,3\nsoftmax,0.5\npool1,n/a\n",
        "name,time_ms\nconv1,3\n...\nsoftmax,0.5\n",
        "name,time_ms\nconv1,3\nsoftmax,0.5\ntotal,5\n",
        "name,time_ms,%\nconv1,3,60\nsoftmax,0.5,10\n",
    ],
)
def test_a_lost_row_makes_the_run_partial(text):
    run = only_run(text)
    assert (run.kernel_sum_us, run.partial, len(run.warnings)) == (3500, True, 1)


def test_equal_rows_are_kept_unless_a_sum_shows_that_they_repeat():
    assert only_run("op,ms\nrelu,1\nrelu,1\n").kernel_sum_us == 2000
    assert only_run("op,ms\nrelu,1\nrelu,1\ntotal,2\n").kernel_sum_us == 2000


def test_numbered_names_are_not_taken_for_a_logger_s_prefix():
    run = only_run("layer | ms\n" + "".join(f"conv{n} | {n}\n" for n in range(1, 5)))
    assert rows(run, "name", "time_us")[3] == ("conv4", 4000)


def test_two_tables_are_two_runs_and_models_are_not_added_up():
    runs = parse_text(TABLES["csv"] + "\nAfter the change:\n" + TABLES["tabs"], "log")
    assert [run.kernel_sum_us for run in runs] == [5000, 5000]
    runs = parse_text("Model,Latency (ms)\nsmall,2\nlarge,9\n", "log")
    assert [(run.model, run.total_us) for run in runs] == [("small", 2000), ("large", 9000)]


def test_a_known_tool_s_table_with_fewer_columns():
    run = only_run(
        "ID  OpType  DataType  Target  Time(us)  FullName\n"
        "1   Conv    INT8      NPU     300       Conv:a\n"
        "2   Erf     FLOAT16   CPU     700       Erf:b\n"
        "Total Operator Elapsed Time(us): 1000\n"
    )
    assert (run.runtime, run.reported_total_us, run.partial) == ("rknn2", 1000, False)
    assert rows(run, "name", "op", "unit", "time_us")[1] == ("Erf:b", "Erf", "CPU", 700)
