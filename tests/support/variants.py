"""Lower-precision variants made without the gate, from each graph's synthetic inputs."""

import json
from dataclasses import replace

from radedge.bundle import Bundle
from radedge.bundle.answers import KnownAnswers
from radedge.pipelines.base import graphs_of
from radedge_calibration.drafts import Drafts
from radedge_calibration.measures import Measure, failures_of
from radedge_calibration.stages import Stage


def stage_of(graph, precision, method="minmax", **options):
    inputs = KnownAnswers.load(graph).inputs
    probes = len(next(iter(inputs.values())))
    stage = Stage(
        graph, precision, [{k: v[n : n + 1] for k, v in inputs.items()} for n in range(probes)], **options
    )
    stage.calibrate(method)
    return stage


def lowered(path, precision, folder, keep=lambda layers: layers, **options):
    """A bundle whose variant is marked as passed. ``keep`` picks the layers to lower."""
    bundle = Bundle.open(path)
    stages = {
        name: stage_of(graph, precision, **options) for name, graph in graphs_of(bundle, "fp32").items()
    }
    folder.mkdir(exist_ok=True)
    draft = Drafts(bundle, precision, stages, folder).bundle({n: keep(s.layers) for n, s in stages.items()})
    (folder / "manifest.json").write_text(draft.manifest.to_json())
    return folder


def with_second_look(path, margin):
    """The bundle, opened, as if its FP16 variant had passed with this margin."""
    bundle = Bundle.open(path)
    variant = replace(bundle.manifest.variants["fp16"], gate="passed", second_look=margin)
    return replace(bundle, manifest=bundle.manifest.with_variant("fp16", variant))


def drop_variant(folder, precision):
    manifest = manifest_of(folder)
    del manifest["variants"][precision]
    (folder / "manifest.json").write_text(json.dumps(manifest))


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def measures_of(folder, precision="int8"):
    figures = manifest_of(folder)["variants"][precision]["reports"][-1]["figures"]
    return {each["name"]: each["value"] for each in figures["measures"]}


def failures_in(folder, precision="int8"):
    figures = manifest_of(folder)["variants"][precision]["reports"][-1]["figures"]
    return failures_of([Measure(**each) for each in figures["measures"]])


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}
