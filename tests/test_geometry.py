import math

import numpy as np
import pytest

from radedge.core.geometry import Box, Window


def windows():
    random = np.random.default_rng(0)
    for _ in range(300):
        x, y, width, height = random.integers(1, 2000, 4).tolist()
        x0, x1, y0, y1 = (v for _ in "xy" for v in sorted(random.choice(225, 2, replace=False).tolist()))
        yield Window.centre_crop(Box(x, y, x + width, y + height), 224), Box(x0, y0, x1, y1)


def test_a_window_is_invertible():
    for window, box in windows():
        assert window.from_frame(*window.to_frame(*box[:2])) == pytest.approx(box[:2], abs=1e-6)


def test_a_box_maps_to_the_least_cover_inside_the_region():
    for window, box in windows():
        start, end = window.to_frame(*box[:2]), window.to_frame(*box[2:])
        found, region = window.box_to_frame(box), window.region
        assert found == (*(math.floor(v + 1e-9) for v in start), *(math.ceil(v - 1e-9) for v in end))
        assert region.x0 <= found.x0 < found.x1 <= region.x1
        assert region.y0 <= found.y0 < found.y1 <= region.y1


def test_half_a_pixel_of_margin_rounds_to_even():
    assert [Window.centre_crop(Box(0, 0, width, 224), 224).left for width in (225, 227, 229)] == [0, 2, 2]
