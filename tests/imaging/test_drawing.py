import numpy as np
import pytest
from fontTools.ttLib import TTFont

from eyolox.imaging import fonts
from eyolox.imaging.drawing import draw_boxes, get_class_color, make_image_grid
from eyolox.imaging.text import render_text

BLANK_IMAGE = np.zeros((200, 300, 3), np.uint8)


def test_boxes_are_drawn_on_a_copy():
    image = draw_boxes(BLANK_IMAGE, [[20, 60, 120, 150]], ["cat 0.91"], [3])
    assert not BLANK_IMAGE.any()
    assert tuple(image[100, 20]) == tuple(image[150, 70]) == get_class_color(3)
    assert image[45:60, 20:60].any() and not image[62:149, 22:119].any()


def compute_text_mask(image, boxes, labels, ids):
    return (
        draw_boxes(image, boxes, labels, ids) != draw_boxes(image, boxes, [""] * len(ids), ids)
    ).any(2)


def test_label_avoids_objects_and_other_labels():
    boxes = [[25, 45, 45, 58], [20, 60, 120, 150], [20, 60, 120, 150]]
    text = compute_text_mask(BLANK_IMAGE + 99, boxes, ["", "cat", "dog"], [0, 1, 2])
    assert not text[:60].any()
    assert text[61:75, 21:40].all() and text[153:165, 21:40].all()


@pytest.mark.parametrize("size_px", [480, 1920])
def test_dense_boxes_get_legend_instead_of_labels(size_px):
    scale = size_px // 480
    grid = [[x, y, x + 10, y + 10] for x in range(20, 440, 30) for y in range(20, 400, 30)]
    ids = np.arange(len(grid)) % 2
    labels = [("car 0.50", "bus 0.50")[i] for i in ids]
    image, boxes = np.zeros((size_px, size_px, 3), np.uint8), np.array(grid) * scale
    assert not compute_text_mask(image, boxes, labels, ids)[: 440 * scale].any()
    legend = draw_boxes(image, boxes, labels, ids)[440 * scale :]
    bus_columns, car_columns = ((legend == get_class_color(i)).all(2).nonzero()[1] for i in (1, 0))
    for name, swatch in {"bus": bus_columns, "car": car_columns}.items():
        text_patch = render_text(name, max(11, size_px // 60), (40, 40, 40))
        assert np.array_equal(
            legend[-len(text_patch) :, swatch.max() + 1 :][:, : text_patch.shape[1]], text_patch
        )


def test_single_small_object_keeps_its_label():
    assert compute_text_mask(BLANK_IMAGE + 99, [[50, 50, 54, 54]], ["bird 0.50"], [0])[
        36:48, 56:100
    ].all()


def test_track_label_without_space_is_reduced_to_id():
    occupied_boxes = [[90, y, 100, y + 10] for y in (46, 62, 81)]
    image = draw_boxes(
        BLANK_IMAGE, [*occupied_boxes, [50, 60, 80, 80]], ["", "", "", "car #7 0.91"], [7] * 4
    )
    patch = render_text("#7", 11, get_class_color(7))
    assert np.array_equal(image[60 - len(patch) : 60, 50 : 50 + patch.shape[1]], patch)


def draw_text(text):
    return draw_boxes(BLANK_IMAGE, [[20, 60, 120, 150]], [text], [0])


@pytest.fixture
def system_fonts(monkeypatch):
    """Replace the system's fonts with an initially empty list of paths."""
    files = []
    monkeypatch.setattr("matplotlib.font_manager.findSystemFonts", lambda: files)
    fonts._list_system_fonts.cache_clear()
    yield files
    for cached_function in (fonts.get_display_name, fonts._find_font, fonts._list_system_fonts):
        cached_function.cache_clear()


@pytest.mark.parametrize("pair", ["éñ", "кш", "γδ", "قط", "חת"])
def test_default_font_covers_common_scripts(system_fonts, pair):
    """A font that lacks a script draws all its letters alike."""
    assert fonts.get_display_name(pair, 0) == pair
    assert not np.array_equal(*map(draw_text, pair))


def test_system_font_is_used_as_fallback(system_fonts, tmp_path):
    font = TTFont(fonts.DEFAULT_FONT)
    for table in font["cmap"].tables:
        table.cmap = {ord("𠀀"): "A", ord("𠀁"): "B"} if table.format == 12 else {}
    font.save(tmp_path / "Rare.ttf")
    (tmp_path / "Broken.ttf").write_bytes(b"no font")
    system_fonts += [str(tmp_path / "Broken.ttf"), str(tmp_path / "Rare.ttf")]
    assert fonts.get_display_name("𠀀𠀁", 0) == "𠀀𠀁"
    assert not np.array_equal(draw_text("𠀀"), draw_text("𠀁"))


def test_name_without_font_is_replaced_by_class_id(system_fonts, log):
    assert [fonts.get_display_name("𠀂 cat", 7) for _ in range(2)] == ["7", "7"]
    (warning,) = log
    assert "fonts-noto-cjk" in warning


def test_system_fonts_are_listed_once(system_fonts, monkeypatch):
    listings = []
    monkeypatch.setattr("matplotlib.font_manager.findSystemFonts", lambda: listings.append(1) or [])
    fonts.split_font_runs("𠀃𠀄𠀅")
    assert len(listings) == 1


def test_empty_nonfinite_and_narrow_inputs_are_drawn():
    assert not draw_boxes(BLANK_IMAGE, np.zeros((0, 4)), [], []).any()
    assert draw_boxes(BLANK_IMAGE[:, :1], [[-1e30, np.nan, np.inf, 9]], ["a\nb" * 99], [0]).any()


def test_grid_contains_every_image():
    images = [np.full((h, w, 3), 100 + h % 7, np.uint8) for h, w in [(50, 80), (1000, 1), (9, 900)]]
    grid = make_image_grid(images, ["a", "猫", ""])
    assert {image[0, 0, 0] for image in images} <= set(np.unique(make_image_grid(images)))
    assert grid.shape[0] > make_image_grid(images).shape[0]
