import numpy as np
import pytest

from layerscope import LayerscopeError
from layerscope._request import InputSpec, make_array, parse_inputs


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("1x3x224x224", [InputSpec((1, 3, 224, 224))]),
        ("1,3,8,8", [InputSpec((1, 3, 8, 8))]),
        ("（1，3，8，８）", [InputSpec((1, 3, 8, 8))]),
        ("[1, 3, 8, 8]", [InputSpec((1, 3, 8, 8))]),
        ("1×3:fp16", [InputSpec((1, 3), dtype="float16")]),
        ("input:0=1x128:int64", [InputSpec((1, 128), "input:0", "int64")]),
        ("[3x4x4,3x2x2]", [InputSpec(items=(InputSpec((3, 4, 4)), InputSpec((3, 2, 2))))]),
        ((1, 3), [InputSpec((1, 3))]),
        ([(1, 3), (2,)], [InputSpec((1, 3)), InputSpec((2,))]),
        ({"a": (1, 3), "b": "2:bool"}, [InputSpec((1, 3), "a"), InputSpec((2,), "b", "bool")]),
        ({"images": [(3, 4, 4)]}, [InputSpec(name="images", items=(InputSpec((3, 4, 4)),))]),
    ],
)
def test_forms(given, expected):
    assert list(parse_inputs(given)) == expected


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("1x3xHxW", "with numbers"),
        ("", "with numbers"),
        ("-1x3", "negative"),
        ((None, 3), "missing"),
        ("0x3", "batch of 1"),
        ("1x99999999x99999999", "more than"),
        ("1x3:float31", "not a data type"),
        (["a=1", "a=2"], "twice"),
        ("gone.npy", "does not exist"),
        (3.5, "not an input"),
    ],
)
def test_bad_forms_name_the_cause(given, cause):
    with pytest.raises(LayerscopeError, match=cause):
        parse_inputs(given)


def test_files_keep_their_names_and_values(tmp_path):
    ids = np.arange(6).reshape(2, 3)
    np.save(tmp_path / "a=b.npy", ids)
    np.savez(tmp_path / "both.npz", ids=ids, mask=np.ones(2, bool))
    (alone,) = parse_inputs(tmp_path / "a=b.npy")
    assert (alone.name, alone.shape, alone.dtype) == (None, (2, 3), "int64")
    assert np.array_equal(make_array(alone), ids)
    assert [spec.name for spec in parse_inputs(f"{tmp_path}/both.npz")] == ["ids", "mask"]


def test_a_pickle_is_not_an_input(tmp_path):
    np.save(tmp_path / "object.npy", np.array([{}], object))
    with pytest.raises(LayerscopeError, match=r"numpy\.save"):
        parse_inputs(tmp_path / "object.npy")
