import sys

import pytest

from layerscope._base.files import cache_folder, decode_text

UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
WESTERN = [
    "12 µs",
    "name,time (µs)\r\nconv,12\r\n",
    "Größe 12 µs\n",
    "modèle.onnx\n",
    "It’s “good”",
]
CHINESE = ["模型.onnx\n", "名称,耗时(μs)\nconv,12\n", "conv 12 us\n" * 900 + "激活 12 us\n"]


@pytest.mark.parametrize(("texts", "code_page"), [(WESTERN, "cp1252"), (CHINESE, "gbk")])
def test_text_is_decoded_from_unicode_and_from_its_code_page(texts, code_page):
    for text in texts:
        for encoding in (*UNICODE, code_page):
            assert decode_text(text.encode(encoding)) == text, encoding


def test_a_stray_zero_byte_does_not_change_the_encoding():
    assert decode_text("conv takes 12 µs\0\n".encode()) == "conv takes 12 µs\0\n"


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have their own folders")
def test_the_cache_is_where_linux_users_expect_it(tmp_path, monkeypatch):
    monkeypatch.delenv("LAYERSCOPE_CACHE", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache_folder("a") == tmp_path / ".cache/layerscope/a"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache_folder("a") == tmp_path / "xdg/layerscope/a"
