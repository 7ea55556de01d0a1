"""``radedge build``."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from radedge.cli.app import new_app
from radedge.cli.terminal import precision_text, say
from radedge.errors import UsageError

if TYPE_CHECKING:
    from radedge.bundle import Manifest

app = new_app()

Output = Annotated[Path, typer.Option("--output", "-o", help="The bundle's folder.")]
Notice = Annotated[str, typer.Option(help="A warning for every result, picture and report to carry.")]
Half = Annotated[
    bool, typer.Option("--half", help="Round the weights to FP16, for a bundle a third of the size.")
]
Weights = Annotated[
    str | None, typer.Option(help="Which model, if the checkpoint holds several: state_dict_ema, say.")
]
Positive = Annotated[
    str | None, typer.Option(help="The class that is screened for. Default: malignant or cancer.")
]
Anatomy = Annotated[
    str | None, typer.Option(help="The body part, such as abdomen or breast. DICOM of another is declined.")
]
Force = Annotated[bool, typer.Option("--force", help="Replace the bundle that is there.")]


@app.callback()
def build() -> None:
    """Turn checkpoints into a bundle."""


@app.command()
def radformer(
    checkpoint: Annotated[Path, typer.Argument(help="A state dict, from torch.save or in safetensors.")],
    output: Output,
    crop: Annotated[
        str | None,
        typer.Option(
            help="The crop that it was trained with: release (the authors' code; the default) or paper."
        ),
    ] = None,
    binarisation: Annotated[
        str | None,
        typer.Option(
            help="How --crop paper masks the heat map: otsu (the default), fixed, hysteresis or whole."
        ),
    ] = None,
    classes: Annotated[
        str | None, typer.Option(help="Names in order, with commas. The default is normal,benign,malignant.")
    ] = None,
    positive: Positive = None,
    anatomy: Anatomy = None,
    weights: Weights = None,
    heads: Annotated[int | None, typer.Option(min=1, help="Attention heads. The default is 16.")] = None,
    licence: Annotated[str, typer.Option(help="The weights' licence, for the manifest.")] = "not stated",
    notice: Notice = "",
    half: Half = False,
    force: Force = False,
) -> None:
    """Export a RadFormer in FP32 and FP16, and check both against PyTorch.

    What a checkpoint records about itself need not be given, and cannot be overridden.
    """
    from radedge_build.checkpoint import Notes
    from radedge_build.radformer.build import build_radformer

    notes = Notes()
    manifest = build_radformer(
        checkpoint,
        output,
        crop=crop,
        binarisation=binarisation,
        classes=class_names(classes),
        positive=positive,
        weights=weights,
        anatomy=anatomy,
        heads=heads,
        licence=licence,
        notice=notice,
        half=half,
        force=force,
        notes=notes,
    ).manifest
    names, crop = ", ".join(manifest.settings["classes"]), manifest.settings["crop"]
    say(f"Built {output}: {_variants(manifest)}; {crop} crop; classes {names}.")
    for line in notes.lines():
        say(line)


@app.command()
def dbt(
    detector: Annotated[
        list[Path],
        typer.Option(
            help="Once or twice. YOLOv5u, YOLOv8, YOLO11 or YOLO26 as .pt; or "
            "these or a classic YOLOv5 as ONNX, with or without NMS. Any number of classes."
        ),
    ],
    output: Output,
    classifier: Annotated[
        Path | None,
        typer.Option(
            help="A ProtoPNet on a ResNet, VGG or DenseNet: the authors' .pth, or safetensors. "
            "Without one, findings are unclassified."
        ),
    ] = None,
    prototypes: Annotated[
        Path | None, typer.Option(help="The prototypes' pictures: a folder such as img/epoch-10.")
    ] = None,
    classes: Annotated[
        str | None,
        typer.Option(help="The classifier's classes in order, with commas. Default: benign,cancer."),
    ] = None,
    positive: Positive = None,
    weights: Annotated[
        str | None, typer.Option(help="Which model, if the classifier's file holds several.")
    ] = None,
    size: Annotated[
        int | None,
        typer.Option(help="A slice's long side for the detectors. Default: as they were trained, or 1280."),
    ] = None,
    confidence: Annotated[
        float | None,
        typer.Option(help="Each detector keeps the boxes above it. Default: an export's own, or 0.1."),
    ] = None,
    nms_iou: Annotated[
        float | None,
        typer.Option(
            help="A box that overlaps a better one of its class more is dropped. "
            "Default: an export's own, or 0.1."
        ),
    ] = None,
    nms_free: Annotated[
        bool,
        typer.Option(
            "--nms-free", help="Take a YOLO26 .pt file's one-to-one head, as Ultralytics does with nms=False."
        ),
    ] = False,
    mean: Annotated[
        str | None,
        typer.Option(
            help="What the classifier's crops had subtracted: one number, or three with commas. "
            "Default: as recorded, as the model or --prototypes shows, or 0.5."
        ),
    ] = None,
    std: Annotated[str | None, typer.Option(help="What they were then divided by, as for --mean.")] = None,
    crop_clahe: Annotated[
        bool, typer.Option("--crop-clahe", help="The classifier was trained on crops cut after CLAHE.")
    ] = False,
    detector_licence: Annotated[
        str | None, typer.Option(help="The detectors' licence, in place of what their files state.")
    ] = None,
    classifier_licence: Annotated[str, typer.Option(help="The classifier's licence.")] = "not stated",
    notice: Notice = "",
    half: Half = False,
    force: Force = False,
) -> None:
    """Export detectors and any ProtoPNet in FP32 and FP16, and check each against its original."""
    from radedge_build.checkpoint import Notes
    from radedge_build.dbt.build import build_dbt

    notes = Notes()
    manifest = build_dbt(
        detector,
        classifier,
        output,
        prototypes=prototypes,
        classes=class_names(classes),
        positive=positive,
        weights=weights,
        size=size,
        confidence=confidence,
        nms_iou=nms_iou,
        nms_free=nms_free,
        mean=channels("--mean", mean),
        std=channels("--std", std),
        crop_clahe=crop_clahe,
        detector_licence=detector_licence,
        classifier_licence=classifier_licence,
        notice=notice,
        half=half,
        force=force,
        notes=notes,
    ).manifest
    settings = manifest.settings
    families = " and ".join(each["family"] for each in settings["detectors"])
    judged = "no classifier, so findings are unclassified"
    if own := settings["classifier"]:
        judged = f"{len(own['prototype_classes'])} prototypes; classes {', '.join(settings['classes'])}"
    say(f"Built {output}: {_variants(manifest)}; {families}; {judged}.")
    say(f"Licences: {manifest.weights.licence}")
    for line in notes.lines():
        say(line)


def class_names(classes: str | None) -> list[str] | None:
    return [name.strip() for name in classes.split(",")] if classes else None


def channels(option: str, text: str | None) -> list[float] | None:
    if text is None:
        return None
    with suppress(ValueError):
        if len(values := [float(part) for part in text.split(",")]) in (1, 3):
            return values
    raise UsageError(f"{option} {text} cannot be used. Give one number, or three such as 0.485,0.456,0.406.")


def _variants(manifest: Manifest) -> str:
    return " and ".join(precision_text(name, manifest.fp32_stages(name)) for name in manifest.variants)
