"""Reading a checkpoint: which weights it holds, what it records about them, and what must be assumed."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors
import torch
from torch import Tensor, nn

from radedge.core.classes import MALIGNANT, class_index
from radedge.errors import CheckpointError, UsageError
from radedge_build.backbones import Shapes
from radedge_build.pickles import Record, RefusedClassError, read_pickle, unreadable

M = TypeVar("M", bound=nn.Module)

# The other names that training scripts give each setting.
_SPELLINGS = {
    "size": "(im|img|image|input|crop)_?(size|shape)|imgsz|resolution|height",
    "mean": "((norm|normali[sz]e|img|image|pixel|input)_)?mean",
    "std": "((norm|normali[sz]e|img|image|pixel|input)_)?std|deviation",
    "heads": "(n_?|num_)?(attention_)?heads|n_?head",
    "classes": "classes|class_names|class_to_idx|idx_to_class|id2label|label2id",
    "positive": "positive(_class)?",
    "activation": "activation|act|act_fn|hidden_act",
}
# Where options are kept. A mean anywhere else, as among the scores, is not the images'.
_OPTIONS = re.compile("arg|^opt(s|ions)?$|conf|cfg|param|setting|meta|model|data|prep|transform|norm|input")
# What data-parallel training and torch.compile put into keys, at any depth.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod)\.")
# Tensors that a training script keeps among the weights, and that no answer depends on.
_BOOKKEEPING = re.compile(
    r"(\w*(criterion|loss|metric)\w*|(class|pos)_weights?|n_averaged|(train|val|test)_\w+)(\.|$)"
)
_OTHER_WEIGHTS = "Use weights trained with that; or, if the entry means something else, save them without it."
STARTED_FROM = "started_from"  # In the metadata of a checkpoint that `radedge train` fine-tuned.
_DEPTH = 4  # Of nested dicts. A pickle can also hold itself.


@dataclass
class Notes:
    """Where each fact about the models came from, for ``build`` to print."""

    read: list[str] = field(default_factory=list)
    given: list[str] = field(default_factory=list)
    assumed: list[str] = field(default_factory=list)

    def lines(self) -> Iterator[str]:
        titles = (
            "Read from the files:",
            "Given:",
            "Assumed, as no file says. Check these against the training:",
        )
        for title, facts in zip(titles, (self.read, self.given, self.assumed), strict=True):
            if facts:
                yield title
                yield from (f"  {fact}" for fact in facts)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    tensors: Mapping[str, Tensor]
    options: Mapping[str, Any]
    """What is recorded beside the weights, by dotted name."""
    module: Record | None
    """What was pickled, if it was a whole module."""
    notes: Notes

    def recorded(self, name: str, parse: Callable[[Any], Any] = lambda value: value) -> Any:
        """A setting, under any of its names, or None. ``parse`` gives None for a value that is not one."""
        found = {}
        for key, value in self.options.items():
            if value is not None and re.fullmatch(_SPELLINGS.get(name, name), key.rpartition(".")[2].lower()):
                try:
                    found[key] = parse(value)
                except (LookupError, TypeError, ValueError):
                    raise CheckpointError(
                        f"{self.path}: its {key}, {value!r:.60}, cannot be read. Mend it, and save again."
                    ) from None
        values = [(key, value) for key, value in found.items() if value is not None]
        for key, value in values:
            if value != values[0][1]:
                raise CheckpointError(
                    f"{self.path}: its {values[0][0]} is {_shown(values[0][1])}, but its {key} is "
                    f"{_shown(value)}. Save it again with only the one that the weights were trained with."
                )
        return values[0][1] if values else None

    def settle(self, name: str, given: Any, default: Any, parse: Callable[[Any], Any] = str) -> Any:
        """What is recorded, or else what was given, or else the default. No option overrides the file."""
        recorded = self.recorded(name, parse)
        if recorded is not None and given is not None and recorded != given:
            raise UsageError(
                f"{self.path}: the weights were trained with {name} {_shown(recorded)}, not {_shown(given)}. "
                f"Leave out --{name}."
            )
        notes = self.notes
        for value, facts in ((recorded, notes.read), (given, notes.given), (default, notes.assumed)):
            if value is not None:
                facts.append(f"{self.path.name}: {name.replace('_', ' ')} {_shown(value)}")
                return value
        return None

    def require(self, name: str, wanted: Any, parse: Callable[[Any], Any]) -> None:
        """For a setting that radedge cannot change."""
        if (recorded := self.settle(name, None, wanted, parse)) != wanted:
            raise CheckpointError(
                f"{self.path}: it records {name} {_shown(recorded)}, and radedge runs this model only with "
                f"{_shown(wanted)}. {_OTHER_WEIGHTS}"
            )

    def require_plain_resnet(self) -> None:
        """A state dict holds no strides or activations, but the options beside it may give them away."""
        usual: dict[str, tuple[Any, ...]] = {
            "activation": ("relu",),
            "output_stride": (32,),
            "last_stride": (2,),
            "replace_stride_with_dilation": (False, [False] * 3),
            "bn_eps": (1e-5,),
        }
        for name, values in usual.items():
            found = self.recorded(name, lambda value: value.lower() if isinstance(value, str) else value)
            if found not in (None, *values):
                raise CheckpointError(
                    f"{self.path}: it records {name} {found}, and radedge builds only a ResNet with "
                    f"{values[0]}. {_OTHER_WEIGHTS}"
                )

    def own_classes(self, count: int, default: tuple[str, ...]) -> tuple[str, ...]:
        """Their names, or none if neither the file nor ``default`` has ``count``."""
        names = self.settle("classes", None, default if len(default) == count else None, _as_names) or ()
        return names if len(names) == count else ()

    def classes(
        self, count: int, given: Sequence[str] | None, positive: str | None, default: tuple[str, ...]
    ) -> tuple[tuple[str, ...], str]:
        """The names of the model's ``count`` classes, and the one that suspicion is of."""
        names = self.settle("classes", tuple(given) if given else None, default, _as_names)
        if len(names) != count:
            raise UsageError(
                f"{self.path}: the model has {count} classes, not the {len(names)} of {list(names)}. "
                "Name them in order with --classes."
            )
        told = class_index(names, MALIGNANT[0])
        if told is None and count == 2 and (normal := class_index(names, "normal")) is not None:
            told = 1 - normal
        chosen = self.settle(
            "positive", spelt_as_class(positive, names), None if told is None else names[told], as_text
        )
        if chosen is None:
            raise UsageError(
                f"{self.path}: the names {', '.join(names)} do not tell which class is the suspicious one. "
                "Name it with --positive."
            )
        return names, chosen


def read_checkpoint(
    path: Path,
    marker: str,
    *,
    weights: str | None = None,
    classes: Iterable[str] = (),
    remedy: str | None = None,
    notes: Notes | None = None,
) -> Checkpoint:
    """Takes safetensors or ``torch.save`` files, by content.

    The model is wherever the key ``marker`` is, whatever wraps or prefixes it. ``weights`` chooses among
    several. A whole module is taken if it is made of ``classes``; ``remedy`` is for one that is not.
    """
    content, notes = _content(path, classes, remedy), notes or Notes()
    states = list(_state_dicts(content))
    if not states:
        raise CheckpointError(f"{path}: the file holds no state dict. Save model.state_dict() instead.")
    models = {
        f"{place}{prefix}".rstrip(".") or "top": (tensors, prefix, module)
        for place, tensors, module in states
        for prefix in (key.removesuffix(marker) for key in tensors if f".{key}".endswith(f".{marker}"))
    } or {"top": (states[0][1], "", states[0][2])}
    own = {name: _under(prefix, tensors) for name, (tensors, prefix, _) in models.items()}
    name = _chosen(path, own, weights)
    tensors, prefix, module = models[name]
    if name != "top":
        notes.read.append(f"{path.name}: the weights under {name}")

    # Each tensor belongs to the model with the longest prefix. One that belongs to none may be a layer that
    # was added to this model, so it stays, to be refused.
    prefixes = sorted((other for same, other, _ in models.values() if same is tensors), key=len, reverse=True)
    kept = {
        key.removeprefix(prefix): value
        for key, value in tensors.items()
        if next(filter(key.startswith, prefixes), prefix) == prefix
    }
    for part in prefix.split(".")[:-1]:
        module = module and _unwrapped(module).children.get(part)
    module = module and _unwrapped(module)
    options = dict(_options(content if isinstance(content, Mapping) else {})) | dict(_options(module or {}))
    for key in list(kept):
        if re.fullmatch(rf"(\w*norm\w*\.)?({_SPELLINGS['mean']}|{_SPELLINGS['std']})", key):
            options[key] = kept.pop(key).flatten().tolist()
        elif _BOOKKEEPING.match(key):
            notes.assumed.append(f"{path.name}: {key} served only in training")
            del kept[key]
    return Checkpoint(path, kept, options, module, notes)


def started_from(path: Path) -> str | None:
    """The checkpoints that this one was fine-tuned from, if it says."""
    try:
        with safetensors.safe_open(path, "pt") as stored:
            return as_text((stored.metadata() or {}).get(STARTED_FROM))
    except safetensors.SafetensorError:  # Training writes no other kind.
        return None


def filled(make: Callable[[Shapes], M], tensors: Mapping[str, Tensor], name: str) -> M:
    """A frozen model of whatever size the tensors have. Raises ``ValueError`` if they do not fit it.

    ``make`` raises ``KeyError`` with a tensor that the model has and the shapes lack.
    """
    try:
        with torch.device("meta"):  # Spares initialising weights that are then replaced.
            model = make({key: tuple(value.shape) for key, value in tensors.items()})
    except KeyError as error:
        raise ValueError(f"it has no {error.args[0]} (its first tensor is {next(iter(tensors))})") from None
    except IndexError:
        raise ValueError("one of its weights is a scalar") from None
    state = model.state_dict()
    for key in sorted(filter(_matters, tensors.keys() - state.keys())):
        raise ValueError(f"it has {key}, which {name} has not")
    for key, wanted in state.items():
        if not _matters(key):
            state[key] = torch.zeros((), dtype=torch.long)
        elif key not in tensors:
            raise ValueError(f"it has no {key}")
        elif tensors[key].shape != wanted.shape:
            raise ValueError(f"{key} has the shape {tuple(tensors[key].shape)}, not {tuple(wanted.shape)}")
        else:
            state[key] = tensors[key].float()
            if not state[key].isfinite().all():
                raise ValueError(f"{key} holds NaN or infinity")
    model.load_state_dict(state, assign=True)
    return model.eval().requires_grad_(False)


def spelt_as_class(positive: str | None, classes: Sequence[str]) -> str | None:
    if positive is None:
        return None
    if (index := class_index(classes, positive)) is None:
        raise UsageError(f"--positive {positive} is no class. Give one of {', '.join(classes)}.")
    return classes[index]


def as_size(value: Any) -> int | tuple[int, ...]:
    """A square's side, from one number or from a shape such as 3, 224, 224."""
    sides = tuple(map(int, np.ravel(value)[-2:]))
    return sides[0] if len(set(sides)) == 1 else sides


def as_channels(value: Any, white: int | None = None) -> tuple[float, ...]:
    """A mean or a deviation for three channels that run from 0 to 1, from one for 0 to ``white``."""
    values = np.broadcast_to(np.ravel(np.array(value, np.float64)), 3)
    return tuple(np.round(values / (white or white_of(value)), 7).tolist())


def white_of(mean: Any) -> int:
    return 255 if np.max(mean) > 1 else 1


def as_text(value: Any) -> str | None:
    """For a name that scripts also give to switches and sizes."""
    return value if isinstance(value, str) else None


def _content(path: Path, classes: Iterable[str], remedy: str | None) -> object:
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        if is_safetensors:
            with safetensors.safe_open(path, "pt") as stored:
                metadata = {key: _from_json(value) for key, value in (stored.metadata() or {}).items()}
                return metadata | {key: stored.get_tensor(key) for key in stored.keys()}  # noqa: SIM118
    except (OSError, safetensors.SafetensorError) as error:
        raise unreadable(path, error) from None
    try:
        return read_pickle(path, classes)
    except RefusedClassError as error:
        cause = (
            f"it needs {error.args[0]}" if remedy and error.args[0] else "not a checkpoint of plain tensors"
        )
        remedy = remedy or "Save the weights with torch.save(model.state_dict(), path) or as safetensors."
        raise CheckpointError(
            f"{path}: {cause}, and radedge never runs code from a pickle. {remedy}"
        ) from None


def _from_json(text: str) -> Any:
    """Metadata is text, which scripts write with ``json.dumps`` or with ``str``."""
    text = {"True": "true", "False": "false", "None": "null"}.get(text, text)
    try:
        return json.loads(text.replace("(", "[").replace(")", "]") if text[:1] == "(" else text)
    except (ValueError, RecursionError):
        return text


def _state_dicts(content: object, place: str = "") -> Iterator[tuple[str, dict[str, Tensor], Record | None]]:
    """Each dict or module that holds tensors, with its dotted place in the file."""
    module = content if isinstance(content, Record) else None
    items = module.tensors() if module else content if isinstance(content, Mapping) else {}
    if tensors := {_WRAPPERS.sub("", str(k)): v for k, v in items.items() if isinstance(v, Tensor)}:
        yield place, tensors, module
    for key, value in items.items() if place.count(".") < _DEPTH else ():
        yield from _state_dicts(value, f"{place}{key}.")


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}


def _chosen(path: Path, models: Mapping[str, Mapping[str, Tensor]], wanted: str | None) -> str:
    first, *others = models
    if wanted is None and all(
        key in models[first] and torch.equal(value, models[first][key])
        for other in others
        for key, value in models[other].items()
    ):
        return first
    if wanted is None or wanted not in models:
        cause = "it holds more than one model" if wanted is None else f"it has no weights under {wanted}"
        raise CheckpointError(
            f"{path}: {cause}. Choose with {' or '.join(f'--weights {n}' for n in models)} "
            "(to `radedge train`, give that as --model)."
        )
    return wanted


def _unwrapped(module: Record) -> Record:
    return module.children.get("module", module)


def _options(content: Mapping[Any, Any] | Record, place: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in (content.state if isinstance(content, Record) else content).items():
        if isinstance(value, Record) and value.array is not None:
            yield f"{place}{key}", value.array.tolist()
        elif isinstance(value, Tensor):
            if value.numel() <= 3 and "." not in str(key):
                yield f"{place}{key}", value.tolist()
        elif isinstance(value, Mapping | Record) and _OPTIONS.search(str(key).lower()):
            yield from _options(value, f"{place}{key}.") if place.count(".") < _DEPTH else ()
        else:
            yield f"{place}{key}", list(value) if isinstance(value, tuple) else value


def _as_names(value: Any) -> tuple[str, ...] | None:
    if isinstance(value, int):  # A count, which the tensors also give.
        return None
    if isinstance(value, Mapping):  # From names to numbers, or the reverse.
        by_name = all(isinstance(each, int) for each in value.values())
        numbered = {int(v if by_name else k): k if by_name else v for k, v in value.items()}
        value = [numbered[number] for number in range(len(value))]
    if not isinstance(value, list):
        raise TypeError
    return tuple(map(str, value))


def _shown(value: Any) -> str:
    return ", ".join(map(str, value)) if isinstance(value, tuple | list) else str(value)


def _matters(key: str) -> bool:
    return not key.endswith("num_batches_tracked")
