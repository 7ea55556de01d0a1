"""A bundle's fitted decision, applied to what was found in a volume."""

from __future__ import annotations

from dataclasses import replace

from radedge.core.classes import probabilities_of
from radedge.core.findings import Finding, Screening
from radedge.pipelines.dbt.settings import Settings


def decided(screening: Screening, settings: Settings) -> Screening:
    """The last step in making a result. A crop alone has no detection score, so it is left as it is."""
    if screening.provenance.decision is None:
        return screening
    listed = (each for each in screening.findings if each.score >= settings.least_score)
    return replace(screening, findings=tuple(_decided(each, settings) for each in listed))


def _decided(finding: Finding, settings: Settings) -> Finding:
    if settings.classifier is None:
        return finding
    classes = settings.classes
    # The explanation must be of the class that is called, which may no longer be the largest logit's.
    weights = settings.classifier.last_layer[classes.index(finding.label)]
    prototypes = tuple(replace(each, weight=weights[each.id]) for each in finding.prototypes)
    probabilities = probabilities_of(finding.logits, classes, finding.score)
    return replace(finding, prototypes=prototypes, probabilities=probabilities)
