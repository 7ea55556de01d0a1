"""PyTorch at its best, as an engine among radedge's own decoders, image steps and CUDA graph.

``python -m radedge_bench.tuned BUNDLE GRAPH`` compiles one graph in FP16 for the GPU. Run for each graph
side by side, it fills PyTorch's caches sooner than ``bench`` would.
"""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.optimization import fuse
from torch.nn.utils.fusion import fuse_conv_bn_weights

from radedge.bundle import Bundle, GraphFile
from radedge.cuda.gpu import Gpu
from radedge.engines.base import Engine, Enqueue, Executable, GpuBuffers, HostBuffers
from radedge.engines.torch.program import OnGpu, Run, on_cpu
from radedge.pipelines.dbt.settings import CLASS_CONFIDENCE, CLASSIFIER, CONFIDENCE
from radedge.pipelines.loading import load
from radedge_build.backbones import Branch, ResNet
from radedge_build.dbt.build import restore_protopnet, restore_yolo
from radedge_build.dbt.yolo import import_ultralytics
from radedge_build.radformer.build import restore_radformer
from radedge_build.radformer.model import RadFormer

Network = Callable[..., Mapping[str, Tensor]]
"""From a graph's inputs, in order, to its outputs by name, in any type and layout."""

TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class Tuned(Engine, ABC):
    """The research code's modules, with batch norms folded, channels last, and weights in one precision.

    The graphs named in ``compiled`` go through ``torch.compile``.
    """

    name, on_cpu, on_gpu, verified = "PyTorch", True, True, False

    def __init__(self, bundle: Bundle, device: str, precision: str, compiled: Collection[str] = ()) -> None:
        self._bundle, self._device, self._dtype, self._compiled = bundle, device, TYPES[precision], compiled

    def _load_on_cpu(self, graph: GraphFile, buffers: HostBuffers) -> Executable:
        run = on_cpu(self._prepare, graph, buffers)
        run()  # A warm-up with no findings would not reach DBT's classifier.
        return Executable(run)

    def _load_on_gpu(self, graph: GraphFile, buffers: GpuBuffers, gpu: Gpu) -> Enqueue:
        return OnGpu(self._prepare, graph, buffers, gpu)

    def _prepare(self, graph: GraphFile, buffers: Mapping[str, Any], device: torch.device) -> Run:
        inputs, outputs = list(graph.signature.inputs), list(graph.signature.outputs)
        network = self._network(graph, buffers[inputs[0]].shape)

        # When compiled, each copy becomes part of the kernel that computes the value.
        def fill(sources: list[Tensor], targets: list[Tensor]) -> None:
            results = network(*sources)
            for name, target in zip(outputs, targets, strict=True):
                target.copy_(results[name])

        function = _compile(fill, device) if graph.name in self._compiled else fill

        def run(tensors: Mapping[str, Tensor]) -> None:
            # Autograd's own thread would take memory from outside the CUDA graph's pool.
            with torch.no_grad(), torch.autograd.set_multithreading_enabled(False):
                function([tensors[name] for name in inputs], [tensors[name] for name in outputs])

        return run

    @abstractmethod
    def _network(self, graph: GraphFile, shape: tuple[int, ...]) -> Network: ...

    def _convert(self, module: nn.Module) -> None:
        module.requires_grad_(False).to(self._device, self._dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]


class _RadFormer(Tuned):
    def _network(self, graph: GraphFile, shape: tuple[int, ...]) -> Network:
        stages: dict[str, Network] = {"global": _global, "local": _local, "fusion": _fusion}
        return partial(stages[graph.name], self._radformer, self._dtype)

    @cached_property
    def _radformer(self) -> RadFormer:
        model = restore_radformer(self._bundle)
        _fold_norms(model.resnet, model.resnet.conv1)
        _fold_norms(model.local_branch, model.local_branch.conv2)
        self._convert(model)
        return model


class _Dbt(Tuned):
    def _network(self, graph: GraphFile, shape: tuple[int, ...]) -> Network:
        return self._classifier(graph) if graph.name == CLASSIFIER else self._detector(graph, shape)

    def _classifier(self, graph: GraphFile) -> Network:
        model, dtype = restore_protopnet(graph).to(self._device), self._dtype
        if isinstance(model.features, ResNet):
            _fold_norms(model.features, model.features.conv1)
        else:
            model.features.features = fuse(model.features.features)  # type: ignore[assignment]
        self._convert(model.features)
        self._convert(model.add_on_layers)

        def classify(crops: Tensor) -> dict[str, Tensor]:
            patches = model.patches(_channels_last(crops.expand(-1, 3, -1, -1), dtype)).float()
            maps = model.similarity((patches[:, None] - model.prototype_vectors).square().sum(dim=2))
            return {"logits": model.last_layer(maps.amax(dim=(2, 3))), "similarity_maps": maps}

        return classify

    def _detector(self, graph: GraphFile, shape: tuple[int, ...]) -> Network:
        model = restore_yolo(graph)
        if model is None:
            raise ValueError("a detector that came as ONNX has no PyTorch model")
        model, channels, dtype = model.eval().fuse(verbose=False), model.yaml["channels"], self._dtype
        self._convert(model)
        head, boxes, confidence = model.model[-1], f"{graph.name}_boxes", graph.name + CONFIDENCE
        # The anchors are made here, once, and stay in FP32: 16 bits would move boxes by pixels.
        strides = head.stride.tolist()
        grids = [torch.empty(1, 1, *(n // int(s) for n in shape[2:]), device=self._device) for s in strides]
        anchors, scales = (each.T for each in import_ultralytics().utils.tal.make_anchors(grids, strides))
        head._get_decode_boxes = lambda x: head.decode_bboxes(head.dfl(x["boxes"]), anchors[None]) * scales

        def detect(image: Tensor) -> dict[str, Tensor]:
            found = model(_channels_last(image.expand(-1, channels, -1, -1), dtype))[0]
            return {
                boxes: found[:, :4],
                confidence: found[:, 4:].amax(dim=1),
                graph.name + CLASS_CONFIDENCE: found[:, 4:],
            }

        return detect


def tuned_engine(bundle: Bundle, device: str, precision: str, compiled: Collection[str] = ()) -> Tuned:
    kinds: dict[str, Callable[..., Tuned]] = {"radformer": _RadFormer, "dbt": _Dbt}
    return kinds[bundle.manifest.pipeline](bundle, device, precision, compiled)


def _compile(function: Callable[..., None], device: torch.device) -> Callable[..., None]:
    from torch._dynamo import config as dynamo
    from torch._inductor import config as inductor

    # The pipeline's CUDA graph takes in the kernels, so PyTorch must not record one of its own.
    mode = "max-autotune-no-cudagraphs" if device.type == "cuda" else None
    compiled = torch.compile(function, fullgraph=True, dynamic=False, mode=mode)

    def run(*arguments: object) -> None:
        # Every graph and shape counts as the same function compiled again.
        # Freezing makes the weights constants, which can be packed and joined beforehand.
        with dynamo.patch(cache_size_limit=256), inductor.patch(freezing=True):
            compiled(*arguments)

    return run


def _global(model: RadFormer, dtype: torch.dtype, image: Tensor) -> dict[str, Tensor]:
    features = model.resnet(_channels_last(image, dtype))
    return {
        "global_pooled": features.mean(dim=(2, 3), dtype=torch.float32),
        "channel_sum": features.sum(dim=1, dtype=torch.float32),
    }


def _local(model: RadFormer, dtype: torch.dtype, crop: Tensor) -> dict[str, Tensor]:
    features = model.local_branch(_channels_last(crop, dtype))
    return {"local_pooled": features.mean(dim=(2, 3), dtype=torch.float32), "features": features}


def _fusion(model: RadFormer, dtype: torch.dtype, pooled: Tensor, present: Tensor) -> dict[str, Tensor]:
    whole, words, head = pooled.to(dtype), present.to(dtype), model.local_branch.fc

    def best_logit(words: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        fused, attention = model.fusion_branch(whole, words)
        return fused.max(dim=1).values.sum(), (fused, attention)

    # Unlike autograd.grad, this compiles into one graph with the forward pass.
    gradient, (fused, attention) = torch.func.grad(best_logit, has_aux=True)(words)
    scores = [gradient * present, gradient.float(), head.weight[fused.argmax(dim=1)] * present]
    return {
        "logits": torch.stack([model.resnet.fc(whole), head(words), fused], dim=1),
        "word_scores": torch.stack(scores, dim=1),
        "attention": attention,
    }


def _channels_last(image: Tensor, dtype: torch.dtype) -> Tensor:
    return image.to(dtype, memory_format=torch.channels_last)


def _fold_norms(net: Branch, stem: nn.Conv2d) -> None:
    """``stem`` is the convolution before the first batch norm."""
    net.bn1 = _folded(stem, net.bn1)
    for block in net.blocks:
        block.units = [(conv, _folded(conv, norm)) for conv, norm in block.units]
        if block.downsample is not None:
            block.downsample[1] = _folded(*block.downsample)


def _folded(conv: Any, norm: Any) -> Any:
    statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
    return nn.Identity()


if __name__ == "__main__":
    opened = Bundle.open(Path(sys.argv[1]))
    engine = tuned_engine(opened, "cuda:0", "fp16", sys.argv[2:])
    load(opened, "cuda:0", "fp32", engine=engine, as_published=True, any_image=True).close()
