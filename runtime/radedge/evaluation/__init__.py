"""Results measured against the truth, and against each other."""

from radedge.evaluation.classification import evaluate_classifications, evaluate_crops, evaluate_run
from radedge.evaluation.comparison import Comparison, compare_runs
from radedge.evaluation.detection import evaluate_detections
from radedge.evaluation.fitting import clear_fit, fit_decision, store_fit
from radedge.evaluation.intervals import Estimate
from radedge.evaluation.levels import Level
from radedge.evaluation.measures import Measures, measure
from radedge.evaluation.report import save
from radedge.evaluation.results import ClassifierEvaluation, DetectionEvaluation, Evaluation, Fit

__all__ = [
    "ClassifierEvaluation",
    "Comparison",
    "DetectionEvaluation",
    "Estimate",
    "Evaluation",
    "Fit",
    "Level",
    "Measures",
    "clear_fit",
    "compare_runs",
    "evaluate_classifications",
    "evaluate_crops",
    "evaluate_detections",
    "evaluate_run",
    "fit_decision",
    "measure",
    "save",
    "store_fit",
]
