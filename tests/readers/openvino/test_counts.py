"""Expected values come from each operation's formula."""

import numpy as np
import openvino as ov
import pytest
from openvino import opset13 as ops

import layerscope
from tests.readers.openvino.build import convolutions, save, weight

MACS = 4 * 4 * 6 * (18 + 20)


def count(path, *inputs, **options):
    return layerscope.summary(path, *inputs, **options).models[0]


def test_compressed_weights_count_as_in_the_source(tmp_path):
    model = count(convolutions(tmp_path), weights=True)
    assert (model.totals.macs, model.totals.params, model.uncounted) == (MACS, 234, ())
    assert model.weight_bytes_by_dtype == {"float16": 2 * 234}
    assert (model.weights[0].path, model.weights[0].values.max) == ("stem.0", 107)
    assert [op.function or op.kind for op in model.operators][1:3] == ["elementwise", "relu6"]
    (tmp_path / "m.bin").unlink()
    assert count(tmp_path / "m.xml").totals == model.totals


def test_free_dimensions_get_their_shapes_from_openvino(tmp_path):
    path = convolutions(tmp_path, (-1, 4, -1, -1))
    assert count(path, "3x4x16x8").totals.macs == 6 * MACS
    with pytest.raises(layerscope.LayerscopeError, match="--input x=1x4x224x224"):
        count(path)


def test_scales_and_zero_points_are_no_parameters(tmp_path):
    x = ops.parameter([2, 8], np.float32, name="x")
    limits = [weight(1, 8) for _ in range(4)]
    codes = ops.subtract(ops.convert(weight(6, 8, dtype="uint8"), "f32"), weight(6, 1))
    y = ops.matmul(ops.fake_quantize(x, *limits, 256), codes * weight(6, 1), False, True)
    model = count(save(tmp_path, [y], [x]))
    assert (model.totals.macs, model.weight_bytes_by_dtype) == (96, {"uint8": 48})


def test_attention_and_recurrent_layers(tmp_path):
    x = ops.parameter([2, 5, 8], np.float32, name="x")
    state, matrices = weight(2, 1, 3), [weight(1, 12, 8), weight(1, 12, 3), weight(1, 12)]
    lengths = ops.constant(np.array([5, 5], "int32"))
    y = ops.lstm_sequence(x, state, state, lengths, *matrices, 3, "forward").output(0)
    model = count(save(tmp_path, [ops.scaled_dot_product_attention(y, y, y)], [x]))
    assert [op.macs for op in model.operators] == [10 * 12 * (8 + 3), 2 * 5 * 5 * (3 + 3)]
    assert model.totals.params == 12 * (8 + 3 + 1)


def test_a_loop_over_slices_repeats_its_body(tmp_path):
    x, row = ops.parameter([5, 4], np.float32, name="x"), ops.parameter([1, 4], np.float32)
    body = ov.Model([ops.matmul(row, weight(4, 3), False, False)], [row])
    loop = ov.op.tensor_iterator()
    loop.set_body(body)
    loop.set_sliced_input(row, x.output(0), 0, 1, 1, -1, 0)
    result = loop.get_concatenated_slices(body.results[0].output(0), 0, 1, 1, -1, 0)
    model = count(save(tmp_path, [ops.result(result)], [x]))
    assert (model.totals.macs, model.totals.params, model.uncounted) == (5 * 12, 12, ())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<net ", '<!DOCTYPE net [<!ENTITY a "b"><!ENTITY c "&a;&a;">]><net ', "XML entities"),
        ("<net ", '<!DOCTYPE net [<!ENTITY a SYSTEM "m.bin">]><net ', "XML entities"),
        ('offset="0"', 'offset="999999"', r"m\.bin are truncated"),
        ('offset="0"', 'offset="-8"', "damaged"),
        ('from-layer="0"', 'from-layer="6"', "damaged"),
        ('version="11"', 'version="7"', "IR version 7"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, old, new, message):
    path = convolutions(tmp_path)
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(layerscope.LayerscopeError, match=message):
        count(path)
