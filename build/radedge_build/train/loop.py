"""Epochs that are seeded, shown and saved. A resumed training ends as an unbroken one would."""

from __future__ import annotations

import logging
import math
import pickle
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.random import Generator
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn
from torch.optim import Optimizer

from radedge.core.volumes import DECODERS
from radedge.errors import CheckpointError
from radedge.system.cores import usable_cores
from radedge_build.train.folder import HISTORY, STATE, TrainingFolder, write_pickle, write_table

log = logging.getLogger(__name__)

S = TypeVar("S")
T = TypeVar("T")

Schedule = Callable[[float, int], float]
"""The share of the learning rate, given the epochs done and the epochs in all."""


def cosine(done: float, epochs: int) -> float:
    """After a ramp over the first twentieth."""
    return min(1, 0.1 + 18 * done / epochs) * (1 + math.cos(math.pi * done / epochs)) / 2


def stepped(done: float, epochs: int) -> float:
    return 0.8 ** (int(done) // 5)


@dataclass
class Epoch:
    name: str
    number: int
    count: int
    random: Generator
    optimiser: Optimizer | None
    figures: dict[str, float] = field(default_factory=dict)

    def fit(
        self,
        samples: Sequence[S],
        prepare: Callable[[S, Generator], T],
        losses: Callable[[list[T]], Mapping[str, Tensor]],
        *,
        batch: int,
        schedule: Schedule,
    ) -> None:
        """One pass in random order. The term named ``loss`` is minimised, and all are recorded."""
        assert self.optimiser is not None
        order = self.random.permutation(len(samples)).tolist()
        jobs = list(zip(order, self.random.spawn(len(order)), strict=True))
        prepared = batches(jobs, lambda job: prepare(samples[job[0]], job[1]), batch, self.name)
        done = 0
        for items in prepared:
            share = schedule(self.number + done / len(samples), self.count)
            for group in self.optimiser.param_groups:
                group["lr"] = group.setdefault("initial_lr", group["lr"]) * share
            terms = losses(items)
            if not terms["loss"].isfinite():
                raise CheckpointError(f"Training diverged in {self.name}. Start again with a lower --rate.")
            self.optimiser.zero_grad()
            torch.autograd.backward(terms["loss"])
            self.optimiser.step()
            done += len(items)
            for name, value in terms.items():
                self.figures[name] = self.figures.get(name, 0) + value.item() * len(items) / len(samples)


class Loop:
    """Puts ``model`` in the state that the last finished epoch left."""

    def __init__(self, folder: TrainingFolder, model: nn.Module, seed: int) -> None:
        self._folder, self._model, self._seed = folder, model, seed
        self._history: list[dict[str, Any]] = []
        self._optimiser: dict[str, Any] = {}
        self._passed = 0
        if folder.resuming:
            path = folder.path / STATE
            try:
                state = torch.load(path, "cpu", weights_only=True)
                model.load_state_dict(state["model"])
                self._history, self._optimiser = state["history"], state["optimiser"]
            except (EOFError, KeyError, OSError, RuntimeError, pickle.UnpicklingError):
                raise CheckpointError(f"{path}: it is damaged. Start again with --force.") from None
            log.info("Resuming after %(stage)s epoch %(epoch)d", self._history[-1])

    def epochs(self, stage: str, count: int, optimiser: Optimizer | None = None) -> Iterator[Epoch]:
        """Those of a stage that are still to do. Each is saved when the caller asks for the next."""
        for number in range(count):
            self._passed += 1
            if self._passed <= len(self._history):
                if optimiser and self._passed == len(self._history):
                    optimiser.load_state_dict(self._optimiser)
                continue
            random, start = np.random.default_rng([self._seed, self._passed]), time.monotonic()
            torch.manual_seed(int(random.integers(2**62)))
            epoch = Epoch(f"{stage} {number + 1}/{count}", number, count, random, optimiser)
            yield epoch
            self._history.append({"stage": stage, "epoch": number + 1, **epoch.figures})
            state = optimiser.state_dict() if optimiser else {}
            saved = {"model": self._model.state_dict(), "optimiser": state, "history": self._history}
            write_pickle(self._folder.path / STATE, saved)
            write_table(self._folder.path / HISTORY, self._history)
            report(epoch.name, epoch.figures, time.monotonic() - start)


def report(epoch: str, figures: Mapping[str, float], seconds: float) -> None:
    shown = ", ".join(f"{name.replace('_', ' ')} {value:.3f}" for name, value in figures.items())
    log.info("%s: %s (%.0f s)", epoch, shown, seconds)


def batches(samples: Sequence[S], prepare: Callable[[S], T], size: int, title: str) -> Iterator[list[T]]:
    """In order, prepared ahead on other threads, and of even sizes: batch norm suffers from a small one."""
    parts = np.array_split(np.arange(len(samples)), -(-len(samples) // size)) if samples else []
    pool = ThreadPoolExecutor(min(usable_cores(), DECODERS), "radedge-prepare")
    started = ([pool.submit(prepare, samples[index]) for index in part] for part in parts)
    pending: deque[list[Future[T]]] = deque()
    try:
        for _ in shown(parts, title):
            while len(pending) < 3 and (futures := next(started, None)):
                pending.append(futures)
            yield [future.result() for future in pending.popleft()]
    finally:
        pool.shutdown(cancel_futures=True)


def shown(items: Sequence[T], title: str) -> Iterable[T]:
    """With a bar, on a terminal."""
    console = Console(stderr=True)
    return track(items, title, console=console, transient=True) if console.is_terminal else items
