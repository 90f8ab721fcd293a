import pytest
from PIL import Image as Pillow

from unspool._utils.images import Image


@pytest.mark.parametrize(
    ("mode", "value", "suffix"),
    [("I;16", 16384, "png"), ("I;16", 16384, "pgm"), ("I;16B", 16384, "tiff"), ("I", 16384, "tiff"), ("I", 64, "tiff"), ("F", 0.25, "tiff")],
)  # fmt: skip
@pytest.mark.parametrize("width", [8, 9000])
def test_deep_grey_is_scaled(mode, value, suffix, width, tmp_path):
    picture = Pillow.new(mode, (width, 8), value)
    picture.save(tmp_path / f"a.{suffix}")
    assert [Image.of(source).pixels().getpixel((1, 1)) for source in (picture, tmp_path / f"a.{suffix}")] == [
        (64,) * 3
    ] * 2


@pytest.mark.parametrize(("mode", "suffix"), [("RGB", "jpg"), ("RGB", "webp"), ("I;16", "png"), ("L", "tiff")])
def test_a_rotated_photo_is_turned_upright_once(mode, suffix, tmp_path):
    picture, exif, path = Pillow.new(mode, (40, 20)), Pillow.Exif(), tmp_path / f"a.{suffix}"
    exif[0x0112] = 6  # its left side is the top
    picture.paste(Pillow.new(mode, (20, 20), {"RGB": "white", "L": 255, "I;16": 65535}[mode]))
    picture.save(path, exif=exif, compression="tiff_lzw")
    for source in (path, Pillow.open(path)):
        upright = Image.of(source).pixels()
        assert upright.size == (20, 40) and upright.getpixel((9, 5))[0] > 200 > 50 > upright.getpixel((9, 35))[0]
