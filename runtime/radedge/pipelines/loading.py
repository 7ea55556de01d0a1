"""``radedge.load``: from a bundle's path to a model that is ready to run."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

from radedge.bundle import Bundle
from radedge.errors import DeviceError, UsageError
from radedge.pipelines.base import built_in, graphs_of, pipeline_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from radedge.engines.base import Engine, Target
    from radedge.execution.model import Observer
    from radedge.pipelines.dbt.model import DbtModel
    from radedge.pipelines.radformer.model import RadFormerModel

log = logging.getLogger(__name__)

Location = str | os.PathLike[str] | Bundle


class Options(TypedDict, total=False):
    engine: str | Engine
    batch: int | None
    observer: Observer | None
    rank: str
    words: int
    region: bool | Sequence[int] | None
    stride: int
    as_published: bool
    any_image: bool


@overload
def load(
    bundle: Location,
    device: str = ...,
    precision: str = ...,
    *,
    pipeline: Literal["radformer"],
    **options: Unpack[Options],
) -> RadFormerModel: ...
@overload
def load(
    bundle: Location,
    device: str = ...,
    precision: str = ...,
    *,
    pipeline: Literal["dbt"],
    **options: Unpack[Options],
) -> DbtModel: ...
@overload
def load(
    bundle: Location,
    device: str = ...,
    precision: str = ...,
    *,
    pipeline: str | None = ...,
    **options: Unpack[Options],
) -> RadFormerModel | DbtModel: ...
def load(
    bundle: Location,
    device: str = "auto",
    precision: str = "auto",
    *,
    pipeline: str | None = None,
    engine: str | Engine = "auto",
    batch: int | None = None,
    observer: Observer | None = None,
    **options: Any,
) -> Any:
    """Open a bundle, compile it for this machine if need be, and check it against its known answers.

    Args:
        bundle: a folder made by ``radedge build``, or ``demo-ultrasound`` or ``demo-dbt``.
        device: ``auto``, ``cpu``, ``cuda`` or ``cuda:N``. A GPU that is named never falls back.
        precision: ``auto`` is the fastest variant that passed its gate, else ``fp32``.
        pipeline: ``radformer`` or ``dbt``, to refuse a bundle of the other. It also fixes the model's type.
        engine: ``native``, ``tensorrt``, ``torch`` or ``openvino``. ``auto`` is the fastest that
            ``radedge compile`` found, or else the first that builds and gives the known answers.
        batch: how many frames ``stream`` runs at once (1), or how many of a volume's crops are
            classified at once (8 on a GPU, else 1).
        observer: on the CPU, is lent every buffer after each batch. Calibration reads stages' inputs so.
        rank: which ranking RadFormer's ``result.words`` holds; ``result.rankings`` has all three.
        words: how many words each of RadFormer's rankings has.
        region: whether DBT's detectors search only around the breast. By default they do if the
            variant has passed its gate that way. For ultrasound, x0, y0, x1, y1 of the scan area, in place
            of the one that the header or the pixels give.
        stride: DBT searches every so many slices, and then the neighbours of any hit.
        as_published: prepare the input to the letter of the authors' code, with no safeguard.
        any_image: decline nothing.
    """
    from radedge.engines.selection import arranged, candidates, first_working
    from radedge.execution.model import Runners, Setup, check_not_forked

    opened = bundle if isinstance(bundle, Bundle) else Bundle.open(bundle)
    kind = pipeline_of(opened, pipeline)
    for name in options.keys() - kind.options.keys():
        _check_foreign(opened, name, options.pop(name))
    options = {**kind.options, **options}
    mode = kind.mode(options)
    check_not_forked()

    def start(target: Target, variant: str) -> Any:
        runners = Runners(target, partial(graphs_of, opened), observer)
        try:
            return kind.load(Setup(opened, target, variant, mode, batch, runners), **options)
        except BaseException:
            runners.close()
            raise

    def best_variant(target: Target) -> Any:
        """A pass in the gate counts only if the variant also builds and gives its known answers here."""
        variants = candidates(opened, precision, target, mode=mode)
        for variant, fallback in pairwise(variants):
            try:
                return start(target, variant)
            except DeviceError as error:
                log.warning("Using %s, as %s cannot be used here: %s", fallback, variant, error)
        return start(target, variants[-1])

    return first_working(device, engine, best_variant, partial(arranged, opened, precision))


def _check_foreign(bundle: Bundle, name: str, value: object) -> None:
    """Another pipeline's option is harmless at its default, so one call can load either kind of bundle."""
    owner = next((each for each in built_in() if name in each.options), None)
    if owner is None:
        raise TypeError(f"load() got an unexpected keyword argument {name!r}")
    if value != owner.options[name]:
        raise UsageError(f"{bundle.path}: {name} is for {owner.images}. Leave it out.")
