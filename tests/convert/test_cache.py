import os

import numpy as np
import pytest
import torch

from layerscope import _readers, _runtimes
from layerscope._convert import cache
from layerscope._request import Source, Target, parse_inputs
from layerscope._runtimes.executorch import prepare
from tests.runtimes.models import Scaled


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERSCOPE_CACHE", str(tmp_path / "cache"))
    return lambda: sorted((tmp_path / "cache" / "conversions").iterdir())


@pytest.fixture
def convert(tmp_path):
    def convert(*parts):
        def build(folder):
            convert.builds += 1
            (folder / "model").write_bytes(b"x" * 1000)
            return {"build": convert.builds}

        folder, facts = cache.build_cached(parts, tmp_path, build)
        assert (folder / "model").read_bytes() == b"x" * 1000
        return facts["build"]

    convert.builds = 0
    return convert


def test_a_file_counts_by_its_content(convert, tmp_path):
    first, second = tmp_path / "a", tmp_path / "b"
    first.write_text("one")
    second.write_text("one")
    assert convert(first) == convert(second) == 1
    before = first.stat()
    first.write_text("two")
    os.utime(first, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert convert(first) == 2


def test_values_that_share_their_bytes_have_other_keys():
    zeros = np.zeros(4, "float32")
    values = [zeros, zeros.reshape(2, 2), zeros.view("int32"), ["ab", "c"], ["a", "bc"]]
    values += [[["a"], "b"], ["a", ["b"]], 1, 1.0, "1", True, None]
    assert len(set(map(cache.key_of, values))) == len(values)


def test_an_object_with_no_known_content_never_hits(convert):
    thing = object()
    assert (convert(thing), convert(thing)) == (1, 2)


@pytest.mark.parametrize("name", ["model", "manifest.json"])
def test_a_damaged_entry_is_made_again(convert, entries, name):
    convert("a")
    (entries()[0] / name).write_bytes(b"y" * 1000)
    assert (convert("a"), convert("a")) == (2, 2)


def test_the_entry_used_longest_ago_goes_first(convert, entries, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 2500)
    convert("a"), convert("b")
    for entry in entries():
        os.utime(entry, (0, 0))
    assert [convert(key) for key in "acab"] == [1, 3, 1, 4]
    assert len(entries()) == 2


def test_a_failed_build_leaves_no_entry(entries, tmp_path):
    def build(folder):
        (folder / "model").write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.build_cached(["a"], tmp_path, build)
    assert entries() == []


def test_a_cache_that_cannot_be_made_costs_only_time(convert, tmp_path):
    (tmp_path / "cache").write_text("a file in its place")
    assert (convert("a"), convert("a")) == (1, 2)


@pytest.mark.parametrize("runtime", ["pytorch-mobile", "ncnn", "executorch"])
def test_any_change_to_a_model_is_a_miss(runtime, entries, tmp_path, monkeypatch):
    # Lowering takes seconds, and has no part in the key.
    monkeypatch.setattr(prepare, "_lower", lambda *_: {"calls": {}})

    def count_after(model, shape=(1, 4), **flags):
        loaded = _readers.load(Source(model, parse_inputs(shape)), run=True)
        _runtimes.prepare(loaded, Target(runtime, **flags), tmp_path)
        return len(entries())

    assert count_after(Scaled()) == count_after(Scaled()) == 1
    weight, factor, offset, function = (Scaled() for _ in range(4))
    weight.weight.data[3] = 1.0000001
    factor.factor = 2.0000001
    offset.offset[0] = 1
    function.function = torch.tanh
    assert [count_after(model) for model in (weight, factor, offset, function)] == [2, 3, 4, 5]
    if runtime != "pytorch-mobile":  # whose script suits every shape
        assert count_after(Scaled(), (2, 4)) == 6
        assert count_after(Scaled(), fp16=True) == 7
