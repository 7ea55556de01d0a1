"""Results measured against the truth."""

from radedge.evaluation.detection import evaluate_detections
from radedge.evaluation.report import save
from radedge.evaluation.results import DetectionEvaluation

__all__ = ["DetectionEvaluation", "evaluate_detections", "save"]
