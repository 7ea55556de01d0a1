"""Results measured against the truth."""

from radedge.evaluation.classification import evaluate_classifications, evaluate_crops
from radedge.evaluation.detection import evaluate_detections
from radedge.evaluation.measures import Measures, measure
from radedge.evaluation.report import save
from radedge.evaluation.results import ClassifierEvaluation, DetectionEvaluation

__all__ = [
    "ClassifierEvaluation",
    "DetectionEvaluation",
    "Measures",
    "evaluate_classifications",
    "evaluate_crops",
    "evaluate_detections",
    "measure",
    "save",
]
