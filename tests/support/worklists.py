"""Made-up runs for the worklist, and ways to read its page."""

import numpy as np

DBT, ULTRASOUND = ("benign", "cancer"), ("normal", "benign", "malignant")


def run_of(command, classes=None, **changes):
    return {
        "command": command,
        "bundle": {"name": "small", "hash": "ab" * 32},
        "device": "cpu",
        "engine": "openvino",
        "precision": "fp32",
        "gate": "reference",
        "settings": {"classes": classes or (DBT if command == "screen" else ULTRASOUND)},
        "complete": True,
        **changes,
    }


def answer(logits, classes):
    shares = np.exp(np.subtract(logits, max(logits)))
    probabilities = dict(zip(classes, (shares / shares.sum()).tolist(), strict=True))
    return {"label": classes[np.argmax(logits)], "probabilities": probabilities}


def finding(odds, score):
    prototypes = [{"id": n, "class": "cancer", "similarity": 9.0 - n, "weight": -0.5} for n in range(9)]
    place = {"box": [1, 2, 30, 40], "slice": 4, "slice_range": [3, 7], "score": score}
    return {**place, "logits": [0, odds], **answer([0, odds], DBT), "prototypes": prototypes}


def volume(source, *findings, **more):
    line = {"source": source, "status": "ok", "slices": 22, "truncated": False, "notes": []}
    return {**line, "findings": list(findings), "study": source, "view": "lcc", **more}


def frame(source, logits, number=0, classes=ULTRASOUND, term=None, **more):
    line = {"source": source, "status": "ok", "frame": number, "roi": {"box": [1, 2, 30, 40]}, "notes": []}
    words = [{"id": 0, "weight": 0.25, "lexicon": term}, {"id": 7, "weight": 0.125, "lexicon": None}]
    return {**line, "logits": {"fusion": logits}, **answer(logits, classes), "words": words, **more}


def fault(source, status, reason, **more):
    return {"source": source, "status": status, "reason": f"{source}: {reason}", **more}


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def opened(page, index=0):
    """The reader, on a row of the list."""
    if page.is_visible("#reader"):
        closed(page)
    page.locator(".row").nth(index).press("Enter")
    return page.locator("#reader")


def closed(page):
    page.keyboard.press("Escape")
    page.wait_for_selector("#list")
