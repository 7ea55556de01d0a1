"""Where in a slice there is anything to see.

Tissue is whatever the stretch leaves brighter than black. So nothing that a detector could tell from
the background is ever outside its box: a label, a marker or a noisy background only makes it larger.
"""

from __future__ import annotations

import numpy as np

from radedge.contrast import Span
from radedge.geometry import Box
from radedge.volumes import Stored


def survey(values: Stored) -> tuple[Span, Box]:
    """The least and largest value, and the tissue's box. That is empty if the slice is flat."""
    if values.strides[1] < 0:  # NumPy is many times slower against the grain.
        span, box = survey(values[::-1, ::-1])
        return span, box.turned(values.shape[:2]) if box.width else box
    by_row = values.max(axis=1)
    low, high = int(values.min()), int(by_row.max())
    if low == high:
        return (low, high), Box(0, 0, 0, 0)
    faintest = low - (low - high) // 255
    rows, columns = (np.flatnonzero(line >= faintest).tolist() for line in (by_row, values.max(axis=0)))
    return (low, high), Box(columns[0], rows[0], columns[-1] + 1, rows[-1] + 1)
