"""Manifests with one thing wrong."""

import json

_VALUES = [None, -1, 0, 10**12, "", "x", [], {}, [[]], 1.5, True, float("nan"), float("inf")]


def mangled(path, random, count):
    """Rewrites the file ``count`` times, each time with one value changed or removed."""

    def mangle(node):
        key = random.choice(list(node)) if isinstance(node, dict) else random.integers(len(node))
        if node[key] and isinstance(node[key], dict | list) and random.random() < 0.85:
            mangle(node[key])
        elif random.random() < 0.3:
            del node[key]
        else:
            node[key] = _VALUES[random.integers(len(_VALUES))]

    text = path.read_text()
    for _ in range(count):
        mangle(manifest := json.loads(text))
        path.write_text(json.dumps(manifest))
        yield
