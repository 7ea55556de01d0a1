"""Run folders of made-up lines, for evaluating and comparing without a model."""

import json
from pathlib import Path

import numpy as np

from radedge.core.classes import decision_logits, probabilities_of

THREE, TWO = ("normal", "benign", "malignant"), ("benign", "cancer")


def _answer(logits, classes, score=1.0):
    probabilities = probabilities_of(np.array(logits, float), classes, score).tolist()
    return {
        "label": classes[decision_logits(logits, classes, score).argmax()],
        "probabilities": dict(zip(classes, probabilities, strict=True)),
    }


def frame_line(source, logits, classes=THREE, **more):
    return {
        **{"source": str(source), "status": "ok", "frame": 0, **_answer(logits, classes)},
        **{"logits": {"fusion": list(logits)}, "roi": {"box": [50, 0, 90, 50]}, "words": []},
        **{"region": [0, 0, 200, 100], "analysed_area": [50, 0, 150, 100], **more},
    }


def finding(score, odds=0.0, x=100, classes=TWO):
    """A 50×50 box on slice 20. ``odds`` are the classifier's, of cancer."""
    return {
        **{"box": [x, 100, x + 50, 150], "slice": 20, "slice_range": [18, 23], "score": score},
        **{"logits": [0, odds], "prototypes": [], **_answer([0, odds], classes, score)},
    }


def volume_line(study, view, findings=(), **more):
    return {
        **{"source": f"{study}/{view}.dcm", "status": "ok", "study": study, "view": view, "slices": 40},
        **{"shape": [1000, 2000], "turned": False, "findings": list(findings), **more},
    }


def unanswered(source, status="failed", **more):
    return {"source": str(source), "status": status, "reason": "It cannot be read.", **more}


def write_run(folder, lines, command="classify", classes=None, **description):
    folder, classes = Path(folder), classes or (THREE if command == "classify" else TWO)
    decision = getattr(classes, "decision", None)
    settings = {"classes": list(classes), **({"decision": decision.to_dict()} if decision else {})}
    run = {"command": command, "complete": True, "working_folder": str(Path.cwd()), "settings": settings}
    folder.mkdir(exist_ok=True)
    (folder / "run.json").write_text(json.dumps(run | description))
    (folder / "results.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    if command == "screen":
        rows = [
            f"{line['study']},{line['view']},{each['box'][0]},100,50,50,20,1,{each['score']}"
            for line in lines
            for each in line.get("findings", ())
        ]
        (folder / "predictions.csv").write_text(
            "\n".join(["StudyUID,View,X,Y,Width,Height,Z,Depth,Score", *rows])
        )
    return folder


def write_table(path, header, rows):
    Path(path).write_text("\n".join([header, *rows]))
    return Path(path)
