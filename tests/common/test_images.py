import numpy as np
import pytest
from PIL import Image

from common.errors import UserError
from common.images import open_image

GREY = np.tile(np.arange(0, 256, 15, dtype=np.uint8), (5, 1))


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("grey.png", Image.fromarray(GREY)),
        ("rgba.png", Image.fromarray(GREY).convert("RGBA")),
        ("palette.gif", Image.fromarray(GREY).convert("P")),
        ("cmyk.tif", Image.fromarray(GREY).convert("CMYK")),
        ("16_bits.png", Image.fromarray(GREY.astype(np.uint16) * 257)),
        ("12_bits.tif", Image.fromarray(np.rint(GREY * (4095 / 255)).astype(np.uint16))),
        ("float.tif", Image.fromarray(GREY.astype(np.float32) / 255)),
    ],
)
def test_every_mode_gives_the_same_rgb(name, image, tmp_path):
    image.save(tmp_path / name)
    assert np.array_equal(open_image(tmp_path / name), np.dstack([GREY] * 3))


def test_transparency_shows_white(tmp_path):
    Image.new("RGBA", (2, 2), (9, 9, 9, 0)).save(tmp_path / "clear.png")
    assert open_image(tmp_path / "clear.png").getpixel((0, 0)) == (255, 255, 255)


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GREY)).save(tmp_path / "phone.png", exif=exif)
    assert np.array_equal(np.asarray(open_image(tmp_path / "phone.png"))[..., 0], GREY)


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_bad_files_are_named(suffix, tmp_path):
    path = tmp_path / f"photo.{suffix}"
    with pytest.raises(UserError, match=f"photo.{suffix}: no such file"):
        open_image(path)
    Image.effect_noise((64, 64), 50).save(path)
    path.write_bytes(path.read_bytes()[:1500])
    with pytest.raises(UserError, match="cut short"):
        open_image(path)
    path.write_text("<html>")
    with pytest.raises(UserError, match="not an image"):
        open_image(path)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_300, 60_000])
def test_a_huge_image_is_refused_by_its_header(tmp_path, side):
    (tmp_path / "huge.pgm").write_bytes(f"P5 {side} {side} 255\n".encode())
    with pytest.raises(UserError, match=r"huge.pgm: the image is past the limit of 175 megapixels"):
        open_image(tmp_path / "huge.pgm")
