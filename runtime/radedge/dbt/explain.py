"""From the classifier's buffers to a result."""

from __future__ import annotations

import numpy as np
from PIL import Image

from radedge.bundle import Bundle
from radedge.dbt.settings import Settings, picture_file
from radedge.errors import NonFiniteError
from radedge.findings import Example, Lesion, Prototype
from radedge.geometry import Box
from radedge.results import softmax
from radedge.running.contract import Outputs


class Explainer:
    def __init__(self, bundle: Bundle, settings: Settings) -> None:
        self._settings = settings
        self._examples: dict[int, Example] = {}
        for number, box in enumerate(settings.classifier.source_boxes):
            with Image.open(bundle.file(picture_file(number))) as picture:
                self._examples[number] = Example(np.asarray(picture), box)

    def __call__(self, outputs: Outputs) -> Lesion:
        logits, maps = outputs["logits"], outputs["similarity_maps"]
        if not (np.isfinite(logits).all() and np.isfinite(maps).all()):
            raise NonFiniteError("the classifier's output is not finite")
        classes, classifier = self._settings.classes, self._settings.classifier
        weights = classifier.last_layer[int(logits.argmax())]
        prototypes = tuple(
            Prototype(
                number,
                classes[classifier.prototype_classes[number]],
                float(maps[number].max()),
                weights[number],
                Box(*box),
                self._examples.get(number),
            )
            for number, box in zip(
                outputs["prototype_ids"].tolist(), outputs["prototype_boxes"].tolist(), strict=True
            )
        )
        crop = np.rint((outputs["crop"][0] + 1) * 127.5).astype(np.uint8)
        return Lesion(classes, logits, softmax(logits), prototypes, maps, crop)
