"""Made-up scanners' screens round a scan, and the ways in which video and grabbers spoil them."""

import cv2
import numpy as np

from radedge.core.geometry import Box

THEMES = ("black", "limited range", "grey", "navy", "light", "gradient")
NAME = "PATIENT^NAME  ID 0048213  1961-04-02  GENERAL HOSPITAL"
SETTINGS = ("MI 0.9", "TIs 0.3", "Frq 12.0", "Gn 54", "DR 69", "Map F/0", "D 4.0 cm", "FR 31 Hz", "AO% 100")


def rgb(pixels):
    return pixels if pixels.ndim == 3 else np.dstack([pixels] * 3)


def write(canvas, text, x, baseline, height, colour=(235, 235, 235)):
    cv2.putText(canvas, text, (x, baseline), 0, height / 22, colour, max(height // 11, 1), cv2.LINE_AA)


def background(theme, width, height):
    if theme == "gradient":
        ramp = np.linspace(0, 50, height)[:, None, None] + np.linspace(0, 14, width)[:, None]
        return (ramp * (0.7, 0.9, 1.3)).astype(np.uint8)
    colour = {"black": 0, "limited range": 16, "grey": 52, "navy": (8, 16, 48), "light": 228}[theme]
    return cv2.rectangle(
        np.empty((height, width, 3), np.uint8), (0, 0, width, height), np.resize(colour, 3).tolist(), -1
    )


def screen(random, scan, theme="black", size=None):
    """With a banner, settings, a grey bar, a scale and thumbnails. Also the scan's box, and the name's."""
    rows, columns = scan.shape[:2]
    width, height = size or (columns + int(random.integers(330, 900)), rows + int(random.integers(170, 420)))
    canvas = background(theme, width, height)
    ink = (20, 20, 20) if theme == "light" else (235, 235, 235)
    letters = int(random.integers(10, 22))
    x, y = int(random.integers(110, width - columns - 200)), int(random.integers(64, height - rows - 70))
    banner = y - int(random.choice([0, 3, 12, y - 50]))
    if random.random() < 0.6:
        shade = np.linspace(1, random.choice([1, 0.5]), banner)[:, None, None]
        canvas[:banner] = shade * ((190, 200, 215) if theme == "light" else random.integers(20, 110, 3))
    write(canvas, NAME, 12, banner - 6, letters, ink)
    write(canvas, "L12-5  Breast  2031-02-11 10:42:07", 12, banner - 12 - letters, letters, ink)
    for line, text in enumerate(SETTINGS * 2):
        write(canvas, text, x + columns + 22, y + 20 + line * (letters + 7), letters, ink)
    canvas[y + 20 : y + 200, x - 40 : x - 22] = np.linspace(255, 0, 180)[:, None, None]
    canvas[y : y + rows : 40, x + columns + 3 : x + columns + 12] = ink
    small = rgb(cv2.resize(scan, (84, 60), interpolation=cv2.INTER_AREA))
    for top in range(y, height - 130, 68)[: random.integers(6)]:
        canvas[top : top + 60, -88:-4] = small
    for left in range(6, width - 130, 136):
        cv2.rectangle(canvas, (left, height - 44), (left + 128, height - 6), (70, 74, 82), -1)
        write(canvas, "Measure", left + 12, height - 18, 14)
    box = Box(x, y, x + columns, y + rows)
    canvas[box.slices] = rgb(scan)
    return canvas, box, Box(0, 0, width, banner - 6)


def jpeg(pixels, quality=75):
    encoded = cv2.imencode(".jpg", pixels[..., ::-1] if pixels.ndim == 3 else pixels, [1, quality])[1]
    return cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB if pixels.ndim == 3 else cv2.IMREAD_GRAYSCALE)


def noisy(random, pixels, deviation=2):
    """As an analogue grabber gives it."""
    noise = random.standard_normal(pixels.shape[:2], np.float32) * deviation
    return cv2.add(pixels, rgb(noise) if pixels.ndim == 3 else noise, dtype=cv2.CV_8U)


def fan(scan, apex):
    """As a convex probe gives it, or with an ``apex`` of 0 a sector probe. It touches all four edges."""
    rows, columns = scan.shape[:2]
    y, x = np.ogrid[:rows, :columns]
    x, y = x - columns / 2, y + apex * rows + 1
    reach = (1 + apex) * rows
    angle = np.arcsin(min(columns / 2 / reach, 0.7))
    radius = np.hypot(x, y)
    inside = (np.abs(np.arctan2(x, y)) < angle) & (radius < reach) & (radius > apex * rows / np.cos(angle))
    return (scan * inside)[cv2.boundingRect(inside.view(np.uint8))[1] :, inside.any(axis=0)]
