"""Which part of each frame is analysed and shown: ``--region`` and ``--size``."""

from __future__ import annotations

import re

from radedge.core.frames import MAX_SIDE, Frame
from radedge.core.geometry import Box
from radedge.errors import InputError, UsageError
from radedge.live.captures import Capture, Source

WHOLE_FRAME = "The whole frame is shown and saved, with any name on it. Choose the scan area with --region."


def parse_region(text: str) -> Box:
    if found := re.fullmatch(r"\s*,\s*".join([r"(\d{1,5})"] * 4), text.strip()):
        box = Box(*map(int, found.groups()))
        if min(box.width, box.height) > 0:
            return box
    raise UsageError(
        f"--region {text}: it is not a box. Give X0,Y0,X1,Y1: its left, top, right and bottom in pixels, "
        "such as 320,120,1600,1000."
    )


def parse_size(text: str) -> tuple[int, int]:
    if found := re.fullmatch(r"(\d{1,5})[xX×](\d{1,5})", text.strip()):
        width, height = map(int, found.groups())
        if min(width, height) > 0 and max(width, height) <= MAX_SIDE:
            return width, height
    raise UsageError(f"--size {text}: it is not a frame's size. Give WIDTHxHEIGHT, such as 1920x1080.")


class Framing:
    """A region suits one layout of the screen. At another size it could miss the scan, or take in a name."""

    def __init__(self, source: Source, region: Box | None, size: tuple[int, int] | None) -> None:
        self._name, self._region, self._size = source.name, region or source.region, size
        self._notes = tuple(note for note in source.notes if not (region and "whole frame" in note))
        if not self._region:
            self._notes += (WHOLE_FRAME,)

    def __call__(self, capture: Capture) -> Frame:
        height, width = capture.pixels.shape[:2]
        if self._size not in (None, (width, height)):
            raise InputError(
                "the frame is {}×{}, not {}×{}. ".format(width, height, *self._size or ())
                + "Set the scanner's output back, or start again with another --size and --region."
            )
        if region := self._region:
            if region.x1 > width or region.y1 > height:
                raise InputError(
                    f"the region {','.join(map(str, region))} leaves the {width}×{height} frame. "
                    "Check --region, and for a device --size."
                )
            self._size = width, height
        return Frame(self._name, capture.index, lambda: capture.pixels, region, self._notes)
