import numpy as np
import pytest
from PIL import Image

from layerscope import LayerscopeError, _readers
from layerscope._request import Source
from layerscope._request.data import images
from tests.request.data.parts import load, passthrough, read, save_image

SMALL = passthrough(x=[1, 3, 6, 8])
FREE = passthrough(x=["N", 3, "H", "W"])


def first(net, path, input=None, **options):
    return read(net, path, input, **options)[0].feeds["x"]


def test_the_size_and_the_layout_come_from_the_model(tmp_path):
    pixels = np.asarray(Image.open(path := save_image(tmp_path / "a.png")))
    np.testing.assert_allclose(first(SMALL, path)[0], pixels.transpose(2, 0, 1) / 255, atol=1e-6)
    assert np.array_equal(first(passthrough(x=["u", 1, 6, 8, 3]), path)[0], pixels)
    assert first(passthrough(x=[1, 1, 4, 4]), path).shape == (1, 1, 4, 4)
    assert first(passthrough(x=[1, 3, 12, "W"]), path).shape == (1, 3, 12, 16)
    assert first(FREE, path).shape == (1, 3, 6, 8)
    assert first(FREE, path, "1x3x5x5").shape == (1, 3, 5, 5)


def test_mean_and_std_follow_the_order_of_the_channels(tmp_path):
    path = save_image(tmp_path / "a.png", colour=(255, 51, 0))
    found = first(SMALL, path, preprocess="bgr,mean=0.1/0.2/0.3,std=0.5")[0, :, 0, 0]
    np.testing.assert_allclose(found, [-0.2, 0, 1.4], atol=1e-6)
    assert first(SMALL, path, preprocess="range=255,mean=1")[0, :, 0, 0].tolist() == [254, 50, -1]


@pytest.mark.parametrize("size", [(333, 500), (401, 260)])
def test_imagenet_is_what_torchvision_does(size, tmp_path):
    weights = pytest.importorskip("torchvision").models.ResNet18_Weights.IMAGENET1K_V1
    path = save_image(tmp_path / "a.png", size)
    expected = weights.transforms()(Image.open(path)).numpy()
    np.testing.assert_allclose(first(FREE, path, preprocess="imagenet")[0], expected, atol=1e-5)


def test_a_letterbox_keeps_the_shape_of_the_image(tmp_path):
    path = save_image(tmp_path / "a.png", (16, 8), "white")
    column = first(passthrough(x=[1, 3, 8, 8]), path, preprocess="yolo")[0, 0, :, 0]
    assert np.rint(255 * column).tolist() == [114] * 2 + [255] * 4 + [114] * 2


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGBA", "CMYK", "I;16"])
def test_any_mode_gives_the_same_grey(mode, tmp_path):
    grey = Image.new("L", (8, 6), 102)
    image = Image.new(mode, (8, 6), 102 * 257) if mode == "I;16" else grey.convert(mode)
    image.save(tmp_path / "a.tif")
    np.testing.assert_allclose(first(SMALL, tmp_path / "a.tif"), 0.4, atol=1e-6)


def test_a_rotated_photo_is_turned_upright(tmp_path):
    upright, exif = Image.open(path := save_image(tmp_path / "a.png")), Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(tmp_path / "b.png", exif=exif)
    assert np.array_equal(first(FREE, tmp_path / "b.png"), first(FREE, path))


def test_sub_folders_are_labels_and_other_files_are_counted(tmp_path):
    for name in ("cat/a.JPG", "cat/deeper/b.png", "dog/c.png", "dog/.hidden.png"):
        save_image(tmp_path / name)
    (tmp_path / "README.md").write_text("notes")
    dataset = load(SMALL, tmp_path)[1]
    assert [sample.label for sample in dataset] == ["cat", "cat", "dog"]
    assert "resized to 6x8" in dataset.notes[0] and "1 file was skipped" in dataset.notes[1]


def test_an_image_is_an_input(tmp_path):
    path = save_image(tmp_path / "a.png", colour="white")
    net = passthrough(left=[1, 3, 4, 4], right=["N", 3, "H", "W"])
    source = Source.of(net, [str(path), f"right={path}"], {"preprocess": "mean=0.5"})
    feeds = _readers.feeds(_readers.load(source, run=True))
    assert [array.shape for array in feeds.values()] == [(1, 3, 4, 4), (1, 3, 6, 8)]
    assert all((array == 0.5).all() for array in feeds.values())


def test_bad_files_are_named(tmp_path, monkeypatch):
    with pytest.raises(LayerscopeError, match="holds no samples"):
        read(SMALL, tmp_path)
    good = save_image(tmp_path / "cat" / "a.png", (64, 64))
    (tmp_path / "cat" / "cut.png").write_bytes(good.read_bytes()[:200])
    with pytest.raises(LayerscopeError, match=r"cut\.png, which may be damaged"):
        read(SMALL, tmp_path)
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    with pytest.raises(LayerscopeError, match=r"a\.png has more than 1,000 pixels"):
        read(SMALL, tmp_path)
    save_image(tmp_path / "loose.png")
    with pytest.raises(LayerscopeError, match=r"loose\.png has no label"):
        read(SMALL, tmp_path)


@pytest.mark.parametrize(
    ("net", "steps", "words"),
    [
        (SMALL, "blur", "Can't read 'blur'"),
        (SMALL, "std=0", "Can't read 'std=0'"),
        (SMALL, "mean=1/2", "Can't read"),
        (SMALL, "mean=123.7", "range=255"),
        (SMALL, "crop=5", "makes images of 5x5"),
        (passthrough(x=[1, 1, 4, 4]), "imagenet", "grey"),
        (passthrough(x=["u", 1, 4, 4, 3]), "mean=0.5", "pixels as they are"),
        (passthrough(x=[1, 64]), "bgr", "no input of the model can take"),
    ],
)
def test_steps_that_do_not_fit_are_refused(net, steps, words, tmp_path):
    with pytest.raises(LayerscopeError, match=words):
        read(net, save_image(tmp_path / "a.png"), preprocess=steps)
