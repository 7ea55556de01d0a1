"""``radedge train``."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from radedge.cli.app import new_app
from radedge.cli.options import Device, Images, Paths
from radedge.cli.terminal import say, show
from radedge.core.classes import Classes
from radedge.errors import UsageError
from radedge_build.cli import Anatomy, Positive, channels, class_names

app = new_app()

Output = Annotated[Path, typer.Option("--output", "-o", help="A new folder, or one to resume.")]
Boxes = Annotated[
    Path, typer.Argument(help="BCS-DBT's boxes table, a table of paths and boxes, or a worklist's marks.")
]
Preset = Annotated[str, typer.Option(help="paper, or compact, which trains on two cores.")]
Names = Annotated[str | None, typer.Option(help="Names in order, with commas. Default: from the data.")]
ImageNet = Annotated[
    str | None, typer.Option(help="The ResNet's first weights: a timm name, a file or none.")
]
Weights = Annotated[
    Path | None,
    typer.Option(
        help="A checkpoint to start from, as `radedge build` takes. "
        "It decides the layers, and may have other classes."
    ),
]
Model = Annotated[
    str | None, typer.Option(help="Which model, if --weights holds several: state_dict_ema, say.")
]
Epochs = Annotated[
    str | None, typer.Option(help="One number for all stages, or one for each, as in 30,10,6.")
]
Batch = Annotated[int | None, typer.Option(min=2, help="Images in a step.")]
Rate = Annotated[
    float | None,
    typer.Option(
        help="The learning rate. Default: the preset's, or a fifth of it for a classifier with --weights."
    ),
]
Seed = Annotated[
    int, typer.Option(min=0, max=2**31 - 1, help="Decides the split, and all else that is random.")
]
Force = Annotated[bool, typer.Option("--force", help="Discard the folder's training and start again.")]


@app.callback()
def train() -> None:
    """Train the checkpoints that `radedge build` takes. The same command resumes."""


@app.command()
def radformer(
    data: Annotated[
        list[Path],
        typer.Argument(help="A folder per class, a CSV table such as a worklist's marks, or a GBCU list."),
    ],
    output: Output,
    val: Annotated[Path | None, typer.Option(help="More data, all of it for validation.")] = None,
    images: Images = None,
    classes: Names = None,
    positive: Positive = None,
    anatomy: Anatomy = None,
    preset: Preset = "paper",
    weights: Weights = None,
    model: Model = None,
    heads: Annotated[
        int | None, typer.Option(min=1, help="Attention heads of --weights, if it does not say. Default: 16.")
    ] = None,
    crop: Annotated[
        str | None,
        typer.Option(help="paper or release. Default: paper, or what `build` takes for --weights."),
    ] = None,
    binarisation: Annotated[
        str | None,
        typer.Option(help="otsu, fixed, hysteresis or whole. Default: that of --weights, or otsu."),
    ] = None,
    folds: Annotated[int | None, typer.Option(min=2, help="Cross-validate with this many folds.")] = None,
    imagenet: ImageNet = None,
    bagnet: Annotated[
        str | None,
        typer.Option(help="BagNet's first weights: a BagNet-33's or ResNet-50's, as for --imagenet."),
    ] = None,
    epochs: Epochs = None,
    batch: Batch = None,
    rate: Rate = None,
    seed: Seed = 0,
    device: Device = "auto",
    force: Force = False,
) -> None:
    """Train RadFormer on ultrasound: its global branch, its local branch, then the whole."""
    from radedge.pipelines.radformer.settings import Settings
    from radedge.readers.labels import read_cases, with_classes
    from radedge_build.checkpoint import spelt_as_class
    from radedge_build.train import presets, splits
    from radedge_build.train.folder import Setup, begun_in_format_1
    from radedge_build.train.radformer import CHECKPOINT, cross_validate, read_start, train_radformer
    from radedge_build.train.ultrasound import samples_of

    _check_start(weights, {"imagenet": imagenet, "bagnet": bagnet}, {"model": model, "heads": heads})
    if imagenet and not bagnet and (imagenet == presets.NONE or Path(imagenet).exists()):
        bagnet = presets.NONE  # Whoever avoids one download wants no other.
    changes = {"imagenet": imagenet, "bagnet_weights": bagnet, "batch": batch, "rate": rate}
    begun = None if force else begun_in_format_1(output, "cross-validation" if folds else "radformer")
    recipe = presets.recipe(
        presets.as_begun(begun) if begun else presets.RADFORMER, preset, epochs, **changes
    )
    setup = Setup.of(output, device, seed, force)
    start, chosen = None, dict[str, Any](crop="paper")
    if weights:
        start, recipe, chosen = read_start(weights, model, heads, recipe, rate)
    chosen |= {key: value for key, value in (("crop", crop), ("binarisation", binarisation)) if value}
    cases = [case for source in data for case in read_cases(source, images)]
    cases += [replace(case, split="val") for case in (read_cases(val, images) if val else ())]
    if begun:  # It began with whole clips, split with no regard to studies.
        cases = [replace(case, study="", of_frame="") for case in cases]
    cases, names = with_classes(cases, class_names(classes))
    try:
        settings = Settings(names, positive=spelt_as_class(positive, names), anatomy=anatomy, **chosen)
    except ValueError as error:
        raise UsageError(f"{data[0]}: {error}. See `radedge train radformer --help`.") from None
    samples = samples_of(cases)
    if folds:
        results = []
        for folder, result in cross_validate(samples, folds, recipe, settings, setup, start):
            _show(f"{folder / CHECKPOINT}, on val", [result])
            results.append(result)
        _show(f"Mean ± SD of {folds} folds", results)
        return
    plan = splits.split(samples, {"train": 0.8, "val": 0.2}, seed)
    _show(f"{output / CHECKPOINT}, on val", [train_radformer(samples, plan, recipe, settings, setup, start)])
    say(f"Next: radedge build radformer {output / CHECKPOINT} -o BUNDLE")


@app.command()
def detector(
    boxes: Boxes,
    output: Output,
    family: Annotated[str, typer.Option(help="yolov8, yolov5u or yolo11.")] = "yolov8",
    paths: Paths = None,
    images: Images = None,
    classes: Names = None,
    preset: Preset = "paper",
    weights: Annotated[Path | None, typer.Option(help="An Ultralytics .pt file to start from.")] = None,
    scale: Annotated[str | None, typer.Option(help="The network's size: n, s, m, l or x.")] = None,
    negatives: Annotated[
        int | None, typer.Option(min=0, help="How many lesion-free slices each volume gives.")
    ] = None,
    size: Annotated[int | None, typer.Option(help="A slice's long side, as the detector sees it.")] = None,
    epochs: Epochs = None,
    batch: Batch = None,
    rate: Rate = None,
    seed: Seed = 0,
    device: Device = "auto",
    force: Force = False,
) -> None:
    """Train a YOLO to find lesions in tomosynthesis slices. Its weights are AGPL-3.0."""
    from radedge_build.train import presets
    from radedge_build.train.detector import checkpoint_name, train_detector
    from radedge_build.train.folder import Setup
    from radedge_build.train.marks import read_marks

    changes = {"weights": weights and str(weights), "scale": scale, "size": size, "negatives": negatives}
    recipe = presets.recipe(presets.DETECTOR, preset, epochs, batch=batch, rate=rate, **changes)
    setup = Setup.of(output, device, seed, force)
    marks, _ = read_marks(boxes, paths, images, class_names(classes))
    results = train_detector(marks, recipe, family, setup)
    for split, result in results.items():
        _show(f"{output / checkpoint_name(family)}, on {split} slices", [result], ("recall", "precision"))


@app.command()
def protopnet(
    boxes: Boxes,
    output: Output,
    paths: Paths = None,
    images: Images = None,
    classes: Names = None,
    positive: Positive = None,
    preset: Preset = "paper",
    prototypes: Annotated[
        int | None,
        typer.Option(
            min=1, max=500, help="Prototypes of each class, before pruning. Any more in --weights are kept."
        ),
    ] = None,
    weights: Weights = None,
    model: Model = None,
    mean: Annotated[
        str | None, typer.Option(help="How --weights' crops were normalised, as for `build dbt`.")
    ] = None,
    std: Annotated[str | None, typer.Option(help="The deviation that goes with --mean.")] = None,
    imagenet: ImageNet = None,
    epochs: Epochs = None,
    batch: Batch = None,
    rate: Rate = None,
    seed: Seed = 0,
    device: Device = "auto",
    force: Force = False,
) -> None:
    """Train ProtoPNet on boxed lesions: warm-up, joint training, projection, last layer and pruning."""
    from radedge_build.checkpoint import spelt_as_class
    from radedge_build.train import presets
    from radedge_build.train.folder import Setup
    from radedge_build.train.marks import read_marks
    from radedge_build.train.protopnet import CHECKPOINT, PICTURES, read_start, train_protopnet
    from radedge_build.train.start import fine_tuning

    _check_start(weights, {"imagenet": imagenet}, {"model": model, "mean": mean, "std": std})
    changes = {"imagenet": imagenet, "prototypes": prototypes, "batch": batch, "rate": rate}
    recipe = presets.recipe(presets.PROTOPNET, preset, epochs, **changes)
    setup = Setup.of(output, device, seed, force)
    start = read_start(weights, model, channels("--mean", mean), channels("--std", std)) if weights else None
    recipe = fine_tuning(recipe, rate) if start else recipe
    marks, names = read_marks(boxes, paths, images, class_names(classes))
    results = train_protopnet(marks, recipe, Classes(names, spelt_as_class(positive, names)), setup, start)
    for split, result in results.items():
        _show(f"{output / CHECKPOINT}, on {split} crops", [result])
    say(
        f"Next: radedge build dbt --detector FILE --classifier {output / CHECKPOINT} "
        f"--prototypes {output / PICTURES} -o BUNDLE"
    )


@app.command()
def phantoms(
    kind: Annotated[str, typer.Argument(help="ultrasound or dbt.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A new folder.")],
    count: Annotated[int, typer.Option(min=1, help="How many. A volume takes 14 MB.")] = 60,
    seed: Annotated[int, typer.Option(min=0, help="Each seed gives other phantoms.")] = 0,
) -> None:
    """Make labelled phantoms to train on."""
    from radedge_build.train.phantoms import write_dbt, write_ultrasound

    if kind not in ("ultrasound", "dbt"):
        raise UsageError(f"There are no {kind!r} phantoms. Choose ultrasound or dbt.")
    (write_dbt if kind == "dbt" else write_ultrasound)(output, count, seed)
    say(f"Wrote {count} phantoms and their tables to {output}")


def _check_start(weights: Path | None, rivals: Mapping[str, object], about_it: Mapping[str, object]) -> None:
    """Options by name: other first weights, and those that describe ``weights``."""
    for name, value in (rivals if weights else about_it).items():
        if value is not None:
            cause = (
                "and --weights both give first weights"
                if weights
                else "is about --weights, which is not given"
            )
            raise UsageError(f"--{name} {cause}. Leave it out.")


def _show(title: str, results: Sequence[Mapping[str, Any]], names: Sequence[str] = ()) -> None:
    from radedge.evaluation.measures import FIGURES

    figures = []
    for name in names or FIGURES:
        if values := [result[name] for result in results if result[name] is not None]:
            spread = f" ± {statistics.stdev(values):.3f}" if len(values) > 1 else ""
            figures.append(f"{name.replace('_', ' ')} {statistics.mean(values):.3f}{spread}")
    show(f"{title}: {', '.join(figures)}")
