"""Small RadFormers and synthetic scans, which need no reference data."""

import cv2
import numpy as np


def small_radformer(seed=0, bottleneck=False, depths=(1, 1, 1, 1), classes=3, heads=16, width=32):
    import torch

    from radedge.pipelines.radformer.settings import Settings
    from radedge_build.backbones import Backbone, Stage
    from radedge_build.radformer.build import probe_pictures
    from radedge_build.radformer.model import Architecture, RadFormer

    outer = (8, 16, 16, width)
    resnet = [
        Stage(n, size // 2 if bottleneck else size, size) for n, size in zip(depths, outer, strict=True)
    ]
    bagnet = [Stage(n, 4, size) for n, size in zip((1, 2, 1, 1), outer, strict=True)]
    shape = Architecture(
        Backbone(8, tuple(resnet), bottleneck), Backbone(4, tuple(bagnet)), 2, 8, classes, heads
    )
    torch.manual_seed(seed)
    model = RadFormer(shape).requires_grad_(False)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d | torch.nn.LayerNorm):
            module.weight.uniform_(0.5, 1.5)
            module.bias.normal_(0, 0.2)
            module.momentum = 1.0
    # Real running statistics, so that folding has something to get wrong.
    model.global_stage(probe_pictures(Settings()))
    model.local_stage(probe_pictures(Settings()))
    return model.eval()


def save(model, path, **metadata):
    from safetensors.torch import save_file

    save_file({key: value.contiguous() for key, value in model.state_dict().items()}, path, metadata or None)
    return path


def scan(seed=0, height=180, width=240, colour=False):
    random = np.random.default_rng(seed)
    blobs = cv2.resize(random.uniform(10, 200, (5, 5)), (width, height))
    pixels = np.clip(blobs * random.rayleigh(0.8, (height, width)), 0, 255).astype(np.uint8)
    if colour:  # A patch of Doppler flow.
        pixels = np.dstack([pixels] * 3)
        flow = pixels[height // 3 : 2 * height // 3, width // 3 : 2 * width // 3]
        flow[...] = np.clip(flow * random.uniform(0, 2, flow.shape), 0, 255)
    return pixels


def assert_same(found, expected, tolerance=0.0):
    """Two results agree in the answer and in every part of the explanation."""
    assert (found.label, found.roi) == (expected.label, expected.roi)
    pairs = [(found.heat_map / 255, expected.heat_map / 255), (found.attention, expected.attention)]
    pairs += [(found.logits[head], values) for head, values in expected.logits.items()]
    for rank, ranking in expected.rankings.items():
        assert found.rankings[rank].ids.tolist() == ranking.ids.tolist()
        pairs += [(found.rankings[rank].weights, ranking.weights), (found.rankings[rank].maps, ranking.maps)]
    for a, b in pairs:
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)
