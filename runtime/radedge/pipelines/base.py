"""The front door: from a bundle's path to a model that is ready to run."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from radedge.bundle import Bundle
from radedge.errors import BundleError, UsageError

if TYPE_CHECKING:
    from radedge.engines import Custom


class PipelineKind(NamedTuple):
    images: str
    command: str
    choices: Mapping[str, Any]
    """The defaults of those options of ``load`` that are its own, and change a result."""


PIPELINES = {
    "radformer": PipelineKind("ultrasound", "classify", {"rank": "contribution", "words": 10}),
    "dbt": PipelineKind("tomosynthesis", "screen", {"region": None, "stride": 1}),
}


def load(
    bundle: str | os.PathLike[str] | Bundle,
    device: str = "auto",
    precision: str = "auto",
    *,
    engine: str | Custom = "auto",
    rank: str = "contribution",
    words: int = 10,
    batch: int | None = None,
    region: bool | None = None,
    stride: int = 1,
    pipeline: str | None = None,
) -> Any:
    """Open a bundle, compile it for this machine if need be, and check it against its known answers.

    Gives a ``RadFormerModel`` or a ``DbtModel``, as the bundle says.

    Args:
        bundle: a folder made by ``radedge build``, or ``demo-ultrasound`` or ``demo-dbt``.
        device: ``auto``, ``cpu``, ``cuda`` or ``cuda:N``. A GPU that is named never falls back.
        precision: ``auto`` is the fastest variant that passed its gate, else ``fp32``.
        engine: ``native``, ``tensorrt``, ``torch`` or ``openvino``. ``auto`` is the fastest that
            ``radedge compile`` found, or else the first that builds and gives the known answers.
        rank: which ranking RadFormer's ``result.words`` holds; ``result.rankings`` has all three.
        words: how many words each of RadFormer's rankings has.
        batch: how many frames ``stream`` runs at once (1), or how many of a volume's crops are
            classified at once (8 on a GPU, else 1).
        region: whether DBT's detectors search only around the breast. By default they do if the
            variant has passed its gate that way.
        stride: DBT searches every so many slices, and then the neighbours of any hit.
        pipeline: ``radformer`` or ``dbt``, to refuse a bundle of the other.
    """
    opened = bundle if isinstance(bundle, Bundle) else Bundle.open(bundle)
    make: Callable[..., Any]
    if check_pipeline(opened, pipeline) == "dbt":
        from radedge.pipelines.dbt.model import DbtModel

        make = partial(DbtModel, batch=batch, region=region, stride=stride)
    elif region is not None or stride != 1:
        raise UsageError(f"{opened.path}: region and stride are for tomosynthesis. Leave them out.")
    else:
        from radedge.pipelines.radformer.model import RadFormerModel

        make = partial(RadFormerModel, rank=rank, words=words, batch=1 if batch is None else batch)
    if not isinstance(engine, str):
        return make(opened, device=device, precision=precision, engine=engine)
    from radedge.engines.selection import arranged, first_working

    return first_working(
        device,
        engine,
        lambda place: make(opened, device=place.device, precision=precision, engine=place.engine),
        partial(arranged, opened, precision),
    )


def check_pipeline(bundle: Bundle, wanted: str | None) -> str:
    """The bundle's pipeline, if it is one that is known and wanted."""
    found = bundle.manifest.pipeline
    if found not in PIPELINES:
        raise BundleError(f"{bundle.path}: this radedge has no {found!r} pipeline. Upgrade radedge.")
    if wanted not in (None, found):
        images, command, _ = PIPELINES[found]
        raise UsageError(f"{bundle.path}: the bundle is for {images}. Run it with `radedge {command}`.")
    return found
