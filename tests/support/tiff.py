"""Write TIFF layouts that Pillow cannot."""

import imagecodecs
import pytest


def tiff_encode(samples, **options):
    pytest.importorskip("imagecodecs", "2026.3.6")  # Python 3.10's release only decodes TIFF
    return imagecodecs.tiff_encode(samples, **options)
