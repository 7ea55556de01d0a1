"""How an ultrasound bundle's verdicts stand up to uncurated input.

    python -m radedge_bench.safeguards BUNDLE LABELS.csv [OTHER_ORGANS]

Each image of the table's ``val`` split is put into the situations below, with seeded randomness.
"""

from __future__ import annotations

import io
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image

from radedge.core.classes import positive_class
from radedge.core.frames import Frame, Pixels
from radedge.errors import InputError
from radedge.pipelines.loading import load
from radedge.pipelines.radformer.clips import decide
from radedge.pipelines.radformer.model import RadFormerModel
from radedge.readers.files import discover, read_frames
from radedge.readers.labels import read_cases

NO_VERDICT = "no verdict"
_RATE, _CLIP_FRAMES, _GLIMPSE_FRAMES = 30, 45, 10


def verdict(model: RadFormerModel, image: object) -> str:
    try:
        return model(image).label
    except InputError:
        return NO_VERDICT


def clip_verdicts(model: RadFormerModel, pictures: Sequence[Pixels]) -> tuple[str, list[str]]:
    """Of the clip, and of each frame."""
    frames = [Frame("clip", n, each.view, time=n / _RATE) for n, each in enumerate(pictures)]
    lines = [result.to_dict() for result in model.stream(frames)]
    decision = decide(lines, model.settings.classes)
    label = NO_VERDICT if isinstance(decision, dict) else lines[decision]["label"]
    return label, [line.get("label", NO_VERDICT) for line in lines]


def square(pixels: Pixels, side: int = 400) -> Pixels:
    short = min(pixels.shape)
    top, left = ((each - short) // 2 for each in pixels.shape)
    return np.asarray(Image.fromarray(pixels[top : top + short, left : left + short]).resize((side, side)))


def blended(left: Pixels, right: Pixels, overlap: int = 24) -> Pixels:
    """One wide scan, with no seam that would mark it as a dual view."""
    share = np.linspace(0, 1, 2 * overlap)
    ends = np.pad(left, ((0, 0), (0, overlap)), "reflect"), np.pad(right, ((0, 0), (overlap, 0)), "reflect")
    middle = ends[0][:, -2 * overlap :] * (1 - share) + ends[1][:, : 2 * overlap] * share
    return np.hstack([left[:, :-overlap], middle.astype(np.uint8), right[:, overlap:]])


def on_screen(pixels: Pixels) -> Pixels:
    screen = np.zeros((960, 1280, 3), np.uint8)
    screen[:60] = 36, 60, 96
    cv2.putText(screen, "PATIENT NAME   ID 0000   BREAST   L12-5", (20, 40), 0, 1, (255, 255, 255), 2)
    for row, text in enumerate(("2D", "Gain 60", "DR 65", "MI 0.8", "28 Hz")):
        cv2.putText(screen, text, (10, 140 + 30 * row), 0, 0.6, (220, 220, 220))
    screen[150:450, 1250:1268] = np.linspace(255, 0, 300)[:, None, None]
    height, width = pixels.shape
    left = (1280 - width) // 2
    screen[130 : 130 + height, left : left + width] = pixels[:, :, None]
    return screen


def tagged(pixels: Pixels) -> Image.Image:
    """Stored upside down, with the tag that says so."""
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 3
    Image.fromarray(pixels[::-1, ::-1]).save(file, "PNG", exif=exif, compress_level=0)
    return Image.open(file)


def swaying(pixels: Pixels, random: Generator, count: int) -> Iterator[Pixels]:
    """A probe that slides by up to 5%, rocks by 3° and presses by 4%, about once a second."""
    height, width = pixels.shape
    rates, phases = random.uniform(0.5, 1.5, 4), random.uniform(0, 2 * np.pi, 4)
    for frame in range(count):
        across, down, rock, press = np.sin(2 * np.pi * rates * frame / _RATE + phases)
        move = cv2.getRotationMatrix2D((width / 2, height / 2), 3 * rock, 1 + 0.04 * press)
        move[:, 2] += 0.05 * width * across, 0.02 * height * down
        moved = cv2.warpAffine(pixels, move, (width, height), borderMode=cv2.BORDER_REFLECT)
        yield np.clip(moved + random.normal(0, 2, moved.shape), 0, 255).astype(np.uint8)


DISGUISES: dict[str, Callable[[Pixels], object]] = {
    "a 1280×960 screen around it": on_screen,
    "a black border of 20 pixels": lambda pixels: np.pad(pixels, 20),
    "a black border of 100 pixels": lambda pixels: np.pad(pixels, 100),
    "an orientation tag": tagged,
    "a sepia tint": lambda pixels: (pixels[:, :, None] * (1, 0.8, 0.55)).round().astype(np.uint8),
}


def stills(model: RadFormerModel, cases: Sequence[tuple[Pixels, str]], positive: str) -> Iterator[str]:
    found = [verdict(model, pixels) for pixels, _ in cases]
    pairs = Counter(zip((label for _, label in cases), found, strict=True))
    yield f"{len(cases)} images: {sum(n for (a, b), n in pairs.items() if a == b)} right, " + (
        f"{found.count(NO_VERDICT)} declined, {pairs[positive, 'normal']} cancers called normal"
    )
    others = [(pixels, own) for (pixels, label), own in zip(cases, found, strict=True) if label != positive]
    with load(model.bundle, "cpu", "fp32", pipeline="radformer", as_published=True, any_image=True) as plain:
        before = sum(verdict(plain, pixels) == positive for pixels, _ in others)
    after = sum(own == positive for _, own in others)
    yield f"false {positive} calls among {len(others)}: {after}, and {before} as published"
    for name, disguise in DISGUISES.items():
        changed = sum(verdict(model, disguise(p)) != own for (p, _), own in zip(cases, found, strict=True))
        yield f"verdicts changed by {name}: {changed}"


def placed(
    model: RadFormerModel, cancers: Sequence[Pixels], clear: Sequence[Pixels], positive: str
) -> Iterator[str]:
    gap = np.zeros((len(cancers[0]), 8), np.uint8)
    places: dict[str, Callable[[Pixels, Pixels], Pixels]] = {
        "alone": lambda cancer, other: cancer,
        "at the left of a 2:1 frame": blended,
        "at the right": lambda cancer, other: blended(other, cancer),
        "in the left pane": lambda cancer, other: np.hstack([cancer, gap, other]),
        "in the right pane": lambda cancer, other: np.hstack([other, gap, cancer]),
    }
    for name, place in places.items():
        found = [verdict(model, place(each, clear[n % len(clear)])) for n, each in enumerate(cancers)]
        yield f"of {len(cancers)} cancers {name}: {found.count(positive)} found"


def clips(
    model: RadFormerModel, cancers: Sequence[Pixels], others: Sequence[Pixels], clear: Pixels, positive: str
) -> Iterator[str]:
    random = np.random.default_rng(0)
    judged = [clip_verdicts(model, list(swaying(each, random, _CLIP_FRAMES))) for each in others]
    whole, worst = sum(own == positive for own, _ in judged), sum(positive in each for _, each in judged)
    still = sum(verdict(model, each) == positive for each in others)
    yield f"false {positive} calls of {len(others)} clips: {whole}; by worst frame {worst}; as stills {still}"
    around = list(swaying(clear, random, _GLIMPSE_FRAMES))
    glimpses = ([*around, *swaying(each, random, _GLIMPSE_FRAMES), *around] for each in cancers)
    seen = sum(clip_verdicts(model, each)[0] == positive for each in glimpses)
    yield f"of {len(cancers)} cancers seen for a third of a second: {seen} found"


def main(bundle: str, labels: str, other_organs: str | None = None) -> None:
    val = [case for case in read_cases(Path(labels), None) if case.split == "val"]
    cases = [(np.asarray(Image.fromarray(case.read()[0].decode()).convert("L")), case.label) for case in val]
    with load(bundle, "cpu", "fp32", pipeline="radformer") as model:
        positive = model.settings.classes[positive_class(model.settings.classes) or 0]
        cancers = [square(pixels) for pixels, label in cases if label == positive]
        others = [square(pixels) for pixels, label in cases if label != positive]
        clear = [each for each in others if verdict(model, each) == "normal"]
        print(*stills(model, cases, positive), sep="\n", flush=True)
        if other_organs:
            files = [each.path for each in discover([other_organs]) if each.path.suffix in (".png", ".jpg")]
            found = [verdict(model, read_frames(path)[0]) for path in files]
            print(f"of {len(found)} scans of other organs: {found.count(NO_VERDICT)} declined")
        if clear:
            print(*placed(model, cancers, clear, positive), sep="\n", flush=True)
            print(*clips(model, cancers, others, clear[0], positive), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
