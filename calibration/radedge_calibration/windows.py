"""Known answers at the sizes of DBT's breast region, so that engines can be held to them there too."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import onnx

from radedge.bundle import Bundle
from radedge.bundle.answers import KnownAnswers, probes_of
from radedge.bundle.folder import sha256_of
from radedge.pipelines.dbt.region import regions_of
from radedge.pipelines.dbt.settings import USUAL_SLICE, Settings, answers_file
from radedge_calibration.drafts import answers_of, link_files
from radedge_calibration.reference import ReferenceRunner


def with_window_answers(bundle: Bundle, precision: str, folder: Path) -> Bundle:
    """The bundle again, in an empty ``folder``. The inputs are corners of those that it has."""
    manifest, variant = bundle.manifest, bundle.manifest.variants[precision]
    files, answers, graphs = dict(manifest.files), dict(variant.answers), bundle.graphs(precision)
    reference = manifest.variants["fp32"].answers
    link_files(bundle, folder)
    for name, detector in Settings.of(bundle).named_detectors.items():
        graph, (rows, columns) = graphs[name], detector.canvas(USUAL_SLICE)
        run = ReferenceRunner.of(onnx.load(graph.path, load_external_data=False))
        for size in regions_of(bundle).shapes:
            if (key := answers_file(name, size)) in {*answers, *files} or size[0] > rows or size[1] > columns:
                continue
            if graph.precision == "fp32" and key in reference:  # The same file has the same answers.
                answers[key] = reference[key]
                continue
            inputs = probes_of(graph.answers, dict.fromkeys(graph.signature.inputs, (1, *size)))
            if graph.precision == "fp32":
                known = KnownAnswers.record(inputs, run(inputs))
                known = replace(known, noise=dict.fromkeys(known.outputs, 0.0))
            else:
                known = answers_of(run, inputs)
            answers[key] = file = f"windows/{Path(key).name}"
            (folder / "windows").mkdir(exist_ok=True)
            known.save_own(folder / file)
            files[file] = sha256_of(folder / file)
    return Bundle(folder, manifest.with_variant(precision, replace(variant, answers=answers), files))
