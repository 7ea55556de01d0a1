"""Gives a built bundle the output that its reference judges: the channel means of four backbone stages."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from radedge.bundle import Bundle
from radedge.bundle.answers import KnownAnswers, Tensors, probes_of
from radedge.bundle.folder import plain_metric, sha256_of
from radedge.bundle.manifest import STAGE_MEANS, Shape, Variant
from radedge.engines.graphs import EQUALISED, TYPES, Index, widened
from radedge.engines.static import StaticGraph
from radedge_calibration.drafts import answers_of, link_files, unused_name
from radedge_calibration.equalising import LOSS
from radedge_calibration.graphs import OrtRunner, only_for

_STAGES, _FINEST = 4, 4  # How many are read, and the stride of the first.
_AFTER_BACKBONE = ("ConvTranspose", "Flatten", "Reshape", "Resize")  # These begin a neck or a head.


class StageEnd(NamedTuple):
    name: str
    channels: int
    stride: int


def stage_ends(model: onnx.ModelProto, shape: Shape) -> list[StageEnd]:
    """At each stride, the backbone's last tensor through which every path passes.

    It goes by the graph's structure, since a detector that came as ONNX has names of its own. A model
    with no convolutional backbone has none.
    """
    static = StaticGraph(widened(model), {model.graph.input[0].name: (1, *shape)})
    strides = {
        name: round(shape[1] / size[2])
        for name, size in static.shapes.items()
        if len(size) == 4 and size[2] > 1
    }
    beyond, last = set[str](), ""
    for node in static.nodes:
        name = node.outputs[0]
        if node.kind in _AFTER_BACKBONE or beyond.intersection(node.inputs) or name.startswith(STAGE_MEANS):
            beyond.update(node.outputs)
        elif strides.get(name, 0) >= strides.get(last, _FINEST):
            last = name
    # Walking back from the end, a tensor is on every path when it is the only one that is still needed.
    needed, ends = {last}, dict[int, StageEnd]()
    for node in reversed(static.nodes):
        if needed.intersection(node.outputs):
            if needed == {name := node.outputs[0]} and (stride := strides.get(name, 0)) >= _FINEST:
                ends.setdefault(stride, StageEnd(name, static.shapes[name][1], stride))
            needed = (needed - set(node.outputs)) | (set(node.inputs) - {"", *static.constants})
    return [ends[stride] for stride in sorted(ends)][:_STAGES]


def add_output(model: onnx.ModelProto, ends: Sequence[StageEnd], padding: float | None) -> None:
    """In place, to a graph of any precision.

    Given the value that ``padding`` has, each cell counts by the input's brightness there, and padding not
    at all. So the means are the tissue's, however much black lies around it.
    """
    graph, made = model.graph, Index(model).maker

    def op(kind: str, *inputs: str | float | list[int], output: str = "", **attributes: Any) -> str:
        output, names = output or f"{STAGE_MEANS}/{kind}{len(graph.node)}", []
        for place, value in enumerate(inputs):
            names.append(value if isinstance(value, str) else f"{output}/{place}")
            if not isinstance(value, str):
                array = np.array(value, np.int64 if isinstance(value, list) else np.float32)
                graph.initializer.append(numpy_helper.from_array(array, names[-1]))
        graph.node.append(helper.make_node(kind, names, [output], output, **attributes))
        return output

    def in_float(name: str) -> str:
        if name not in made and name + EQUALISED in made:
            return op("Mul", name + EQUALISED, name + LOSS)
        halves = [f"{name}.{precision}" for precision in TYPES if f"{name}.{precision}" in made]
        return name if name in made else op("Cast", halves[0], to=TensorProto.FLOAT)

    def every(step: int, x: str) -> str:
        return op("Slice", x, [0, 0], [2**31 - 1] * 2, [2, 3], [step, step])

    if padding is None:
        means = [op("ReduceMean", in_float(end.name), [2, 3], keepdims=0) for end in ends]
    else:
        grey, means = every(ends[0].stride, graph.input[0].name), []
        levels = op("Mul", op("Sub", grey, padding), 255.0)
        is_padding = op("Relu", op("Sub", 1.0, op("Mul", levels, levels)))
        finest = op("Mul", grey, op("Sub", 1.0, is_padding))
        for end in ends:
            weights = op("Reshape", every(end.stride // ends[0].stride, finest), [0, 1, -1])
            # Engines keep channels last in memory, so this moves nothing.
            cells = op(
                "Reshape", op("Transpose", in_float(end.name), perm=[0, 2, 3, 1]), [0, -1, end.channels]
            )
            total = op("Max", op("ReduceSum", weights, [2], keepdims=0), 1e-3)
            means.append(op("Div", op("Reshape", op("MatMul", weights, cells), [0, -1]), total))
    op("Concat", *means, axis=1, output=STAGE_MEANS)
    batch = graph.input[0].type.tensor_type.shape.dim[0]
    shape = batch.dim_param or batch.dim_value, sum(end.channels for end in ends)
    graph.output.append(helper.make_tensor_value_info(STAGE_MEANS, TensorProto.FLOAT, shape))


def only_stage_means(model: onnx.ModelProto) -> onnx.ModelProto:
    """The backbone alone, which is under half of a detector's work."""
    return only_for(model, [STAGE_MEANS])


def with_stage_means(
    bundle: Bundle,
    stage: str,
    ends: Sequence[StageEnd],
    padding: float | None,
    folder: Path,
    *,
    in_place: bool,
) -> Bundle:
    """The bundle again, in an empty ``folder``, with the output and its known answers in every variant.

    Other outputs keep their answers, and variants their gates. A bundle that will be changed ``in_place``
    keeps its old files until the end, so the new ones get other names.
    """
    link_files(bundle, folder)
    if STAGE_MEANS in bundle.manifest.graphs[stage].outputs:
        return replace(bundle, path=folder)
    return _Rewriter(bundle, stage, ends, padding, folder, in_place).result


class _Rewriter:
    def __init__(
        self,
        bundle: Bundle,
        stage: str,
        ends: Sequence[StageEnd],
        padding: float | None,
        folder: Path,
        in_place: bool,
    ) -> None:
        manifest = bundle.manifest
        self._bundle, self._stage, self._folder, self._in_place = bundle, stage, folder, in_place
        self._files, self._signature = dict(manifest.files), manifest.graphs[stage]
        self._fp32 = manifest.variants["fp32"].graphs[stage]
        self._graphs: dict[str, str] = {}
        self._runners: dict[str, OrtRunner] = {}
        for file in dict.fromkeys(variant.graphs[stage] for variant in manifest.variants.values()):
            add_output(model := onnx.load(bundle.file(file), load_external_data=False), ends, padding)
            self._runners[file] = OrtRunner.of(only_stage_means(model))
            self._graphs[file] = self._write(file, partial(onnx.save, model))
        known = KnownAnswers.load(bundle.graphs("fp32")[stage])
        known = replace(known, outputs={**known.outputs, **self._runners[self._fp32](known.inputs)})
        self._answers = self._write(self._signature.answers, known.save)
        self._own = cache(self._own_answers)
        variants = {precision: self._variant(variant) for precision, variant in manifest.variants.items()}
        outputs = {**self._signature.outputs, STAGE_MEANS: (sum(end.channels for end in ends),)}
        graphs = {**manifest.graphs, stage: replace(self._signature, outputs=outputs, answers=self._answers)}
        self.result = Bundle(folder, replace(manifest, graphs=graphs, variants=variants, files=self._files))

    def _variant(self, variant: Variant) -> Variant:
        """Answers for another size of input are found by their file's name, so it stays as it is.

        Each variant gets its own answers for that size instead.
        """
        graph, answers = variant.graphs[self._stage], dict(variant.answers)
        for key in dict.fromkeys([*variant.answers, *self._bundle.manifest.files]):
            own = variant.answers.get(key)
            if size := re.fullmatch(rf"answers/{self._stage}-(\d+)x(\d+)\.npz", key):
                answers[key] = self._own(key, (int(size[1]), int(size[2])), own, graph if own else self._fp32)
            elif key == self._signature.answers and own:
                del answers[key]
                answers[self._answers] = self._own(key, None, own, graph)
        return replace(variant, graphs={**variant.graphs, self._stage: self._graphs[graph]}, answers=answers)

    def _own_answers(self, key: str, size: tuple[int, int] | None, own: str | None, graph: str) -> str:
        bundle, signature, run = self._bundle, self._signature, self._runners[graph]
        shapes = {name: (shape[0], *(size or shape[1:])) for name, shape in signature.inputs.items()}
        inputs = probes_of(bundle.file(key if key in bundle.manifest.files else signature.answers), shapes)
        with np.load(bundle.file(own or key)) as stored:
            outputs: Tensors = {name: stored[name] for name in signature.outputs}
            noise = {name: float(stored.get(f"{name}.noise", 0)) for name in signature.outputs}
        exact = KnownAnswers(inputs, run(inputs), {STAGE_MEANS: 0.0})
        added = exact if graph == self._fp32 else answers_of(run, inputs, plain_metric)
        known = KnownAnswers(inputs, {**outputs, **added.outputs}, {**noise, **added.noise})
        return self._write(own, known.save_own, f"fp32/{Path(key).name}")

    def _write(self, old: str | None, save: Callable[[Path], object], name: str = "") -> str:
        """A file in place of ``old``, or else a further one that is called ``name``. Gives its name."""
        name = old if old and not self._in_place else unused_name(self._bundle, old or name, self._files)
        self._files.pop(old or "", None)
        (path := self._folder / name).unlink(missing_ok=True)  # It may be a link to the original.
        save(path)
        self._files[name] = sha256_of(path)
        return name
