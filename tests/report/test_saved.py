import json
import os
import random
from contextlib import suppress
from functools import reduce
from itertools import product
from operator import getitem
from pathlib import Path

import pytest

import layerscope
from layerscope._onnx.demo_network import demo_network
from layerscope._render import render
from tests.models import products

RELEASED = sorted(Path(__file__).with_name("released").glob("schema-*/*.json"))
DAMAGE = (None, 0, -1, 99, 10**50, 1e308, 1e-320, "", "other", [], [99], {}, True)
KEYS = {
    "models": "name totals uncounted layers",
    "models.totals": "params trainable_params buffers macs flops weight_bytes "
    "peak_activation_bytes",
    "models.layers": "path type output_shapes params macs",
    "runs": "model runtime device threads precision latency_us reported_total_us load_us "
    "peak_memory_bytes error kernels",
    "runs.latency_us": "median p90 mean",
    "runs.kernels": "name op kind time_us layers",
    "findings": "rule message advice max_saving_us",
}


@pytest.fixture(scope="module")
def profiled():
    return layerscope.profile(demo_network(), runs=3, depth=2)


def holds(new, old):
    """Whether all of `old` is in `new`, which may have more keys."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def test_the_promised_keys_are_there(profiled):
    for place, keys in KEYS.items():
        found = profiled.to_dict()
        for step in place.split("."):
            found = found[step][0] if isinstance(found[step], list) else found[step]
        assert set(keys.split()) <= found.keys()


@pytest.mark.parametrize("format_name", ["table", "json", "csv", "markdown", "html"])
def test_a_saved_report_renders_the_same(profiled, tmp_path, format_name):
    profiled.save(tmp_path / "r.json")
    loaded = layerscope.load(tmp_path / "r.json")
    assert loaded == profiled
    assert render(loaded, format_name) == render(profiled, format_name)


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_reports_of_released_versions_open_whole(path):
    report = layerscope.load(path)
    saved = json.loads(path.read_bytes())
    assert holds(report.to_dict(), saved)
    names = [one["name"] for one in saved["models"]] + [one["model"] for one in saved["runs"]]
    name = [*names, saved["output"]][0]
    assert name in str(report)
    assert name in render(report, "html")


def test_there_is_a_released_report_of_every_schema(profiled):
    schemas = {int(path.parent.name.removeprefix("schema-")) for path in RELEASED}
    assert schemas == set(range(1, profiled.to_dict()["schema"] + 1))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"schema": 999, "command": "summary"}', "schema 999.*Upgrade"),
        ('{"schema": 1, "models": [', "not complete"),
        ("[" * 100_000, "not complete"),
        ("[1]", "not a layerscope report"),
        ('{"schema": 1, "command": "x", "models": [{"name": 3}]}', r"`str`.*models\[0\].name"),
        ('{"schema": 1, "command": "x", "runs": [{}]}', "damaged"),
        ("", "empty"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_report_is_refused(tmp_path, content, message):
    (tmp_path / "r.json").write_text(content)
    with pytest.raises(layerscope.LayerscopeError, match=message):
        layerscope.load(tmp_path / "r.json")


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    report, folder = layerscope.summary(products(tmp_path / "m.onnx")), tmp_path / "out"
    folder.mkdir()
    (folder / "r.json").write_text("old")

    def full_disk(path, *args, **kwargs):
        path.write_bytes(b"par")
        raise OSError(28, os.strerror(28))

    monkeypatch.setattr(Path, "write_text", full_disk)
    with pytest.raises(layerscope.LayerscopeError, match="No space left"):
        report.save(folder / "r.json")
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"r.json": "old"}


def list_places(value, path=()):
    """Yield the path to every value, but to only the first two and the last item of a list."""
    yield path
    if isinstance(value, dict | list):
        keys = value if isinstance(value, dict) else {*range(len(value))[:2], len(value) - 1} - {-1}
        for key in keys:
            yield from list_places(value[key], (*path, key))


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.stem)
def test_a_damaged_report_is_refused_or_renders(path, tmp_path):
    content = layerscope.load(path).to_dict()
    damages = list(product(list(list_places(content))[1:], DAMAGE))
    count = len(damages) if os.environ.get("LAYERSCOPE_SLOW") else 25
    for (*parents, key), damage in random.Random(0).sample(damages, count):
        holder = reduce(getitem, parents, content)
        kept, holder[key] = holder[key], damage
        (tmp_path / "r.json").write_text(json.dumps(content))
        holder[key] = kept
        for format_name in ("table", "csv", "html", "perfetto", "model-explorer"):
            with suppress(layerscope.LayerscopeError):
                assert isinstance(render(layerscope.load(tmp_path / "r.json"), format_name), str)


@pytest.mark.parametrize(
    ("name", "keys", "value", "message"),
    [
        ("optimize", ("candidates", 0, "run"), 99, r"candidates\[0\].run is 99"),
        ("explain", ("findings", 0, "kernels"), [-1], r"findings\[0\].kernels is -1"),
        ("profile", ("runs", 0, "kernels", 0, "operators"), [99], "operators is 99"),
        ("summary", ("models", 0, "layers", 1, "parent"), "gone", r"layers\[1\] does not fit"),
        ("bench", ("runs", 0, "load_us"), float("nan"), "valid JSON"),
    ],
)
def test_the_damage_is_named(tmp_path, name, keys, value, message):
    content = json.loads(RELEASED[0].with_stem(name).read_bytes())
    reduce(getitem, keys[:-1], content)[keys[-1]] = value
    (tmp_path / "r.json").write_text(json.dumps(content))
    with pytest.raises(layerscope.LayerscopeError, match=message):
        layerscope.load(tmp_path / "r.json")
