import wave

import numpy as np
import pytest

from layerscope import LayerscopeError
from tests.request.data.parts import load, passthrough, read, save_image

TEXT = passthrough(input_ids=["i", "N", "T"], attention_mask=["i", "N", "T"])


@pytest.fixture
def tokenizer(tmp_path):
    library = pytest.importorskip("tokenizers")
    words = {"?": 0, "[PAD]": 1, "good": 2, "bad": 3, "café": 4}
    made = library.Tokenizer(library.models.WordLevel(words, "?"))
    made.pre_tokenizer = library.pre_tokenizers.WhitespaceSplit()
    made.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


def tokens(samples, name="input_ids"):
    return [sample.feeds[name][0].tolist() for sample in samples]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_lines_keep_their_length_unless_one_is_given(encoding, tokenizer, tmp_path):
    (path := tmp_path / "a.txt").write_bytes(
        "good café\r\n\r\nbad bad bad bad\r\n".encode(encoding)
    )
    assert tokens(read(TEXT, path, tokenizer=tokenizer)) == [[2, 4], [3] * 4]
    padded = read(TEXT, path, "input_ids=1x3", tokenizer=tokenizer)
    assert tokens(padded) == [[2, 4, 1], [3] * 3]
    assert tokens(padded, "attention_mask") == [[1, 1, 0], [1, 1, 1]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'id,Text,Label\n7,"good ,",yes\n8,bad,no\n'),
        ("a.csv", "label;review\nyes;good ,\nno;bad\n"),
        ("a.jsonl", '{"text": "good ,", "label": "yes"}\n\n{"text": "bad", "label": "no"}\n'),
    ],
)
def test_a_table_has_text_and_labels(name, content, tokenizer, tmp_path):
    (tmp_path / name).write_text(content)
    samples = read(TEXT, tmp_path / name, tokenizer=tokenizer)
    assert (tokens(samples), [s.label for s in samples]) == ([[2, 0], [3]], ["yes", "no"])


def test_a_table_may_list_images(tmp_path):
    save_image(tmp_path / "lines" / "1.png")
    (tmp_path / "a.csv").write_text("file,text\nlines\\1.png,007\n")
    (sample,) = read(passthrough(x=[1, 3, 4, 4]), tmp_path / "a.csv")
    assert (sample.feeds["x"].shape, sample.label) == ((1, 3, 4, 4), "007")


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.txt", "good\n", "Give --tokenizer"),
        ("a.txt", "\n \n", "holds no samples"),
        ("a.csv", "text,label\ngood,1\nbad,\n", "line 3 has no label"),
        ("a.csv", "text,label\ngood, very,1\n", "line 2 has more columns"),
        ("a.csv", "one,two\ngood,1\n", "which column"),
        ("a.jsonl", '{"text": "good"}\n[1]\n', "line 2 is not a JSON object"),
        ("a.docx", "good", "what kind of data"),
    ],
)
def test_bad_text_is_refused(name, content, words, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(LayerscopeError, match=words):
        read(TEXT, tmp_path / name)


def save_sound(path, frames, rate):
    with wave.open(str(path), "wb") as file:
        file.setparams((2, 2, rate, 0, "NONE", ""))
        file.writeframes(np.array(frames, "<i2").tobytes())


def test_sound_becomes_one_channel_with_its_rate(tmp_path):
    pytest.importorskip("soundfile")
    net = passthrough(audio=["N", "T"], state=[2, "N", 4], sr=["i"])
    save_sound(tmp_path / "a.wav", [[16384, 0], [-32768, -32768]], 8000)
    dataset = load(net, tmp_path)[1]
    ((feeds, _),) = dataset
    assert (feeds["audio"].tolist(), feeds["sr"]) == ([[0.25, -1]], 8000)
    assert not feeds["state"].any() and "no values for state" in dataset.notes[1]
    with pytest.raises(LayerscopeError, match=r"a\.wav is sampled at 8000 Hz, but 16000"):
        read(net, tmp_path, "sr=16000")
    (tmp_path / "b.wav").write_bytes(b"RIFF")
    with pytest.raises(LayerscopeError, match=r"Can't read the sound .*b\.wav"):
        read(net, tmp_path)


def test_a_model_with_only_a_vocabulary_gets_its_tokenizer_from_transformers(tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\ngood\n##ness\n")
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    (tmp_path / "a.txt").write_text("Goodness\n")
    assert tokens(read(TEXT, tmp_path / "a.txt", tokenizer=tmp_path)) == [[2, 5, 6, 3]]
