"""RadFormer in PyTorch: the reference that every export is held to.

The three ``*_stage`` methods are the bundle's three graphs, with the same tensor names.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from radedge_build.backbones import ResNet
from radedge_build.radformer.architecture import Architecture
from radedge_build.radformer.bagnet import BagNet
from radedge_build.radformer.fusion import Fusion


class RadFormer(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.global_branch = nn.ModuleDict({"net": ResNet(architecture.resnet, architecture.classes)})
        self.local_branch = BagNet(architecture.bagnet, architecture.classes)
        self.fusion_branch = Fusion(architecture)

    @property
    def resnet(self) -> ResNet:
        net = self.global_branch["net"]
        assert isinstance(net, ResNet)
        return net

    def global_stage(self, image: Tensor) -> dict[str, Tensor]:
        features = self.resnet(image)
        return {"global_pooled": features.mean(dim=(2, 3)), "channel_sum": features.sum(dim=1)}

    def local_stage(self, crop: Tensor) -> dict[str, Tensor]:
        features = self.local_branch(crop)
        return {"local_pooled": features.mean(dim=(2, 3)), "features": features}

    def fusion_stage(self, global_pooled: Tensor, local_pooled: Tensor) -> dict[str, Tensor]:
        """All three heads' logits, and the word scores by autograd."""
        with torch.enable_grad():
            words = local_pooled.detach().requires_grad_()
            fused, attention = self.fusion_branch(global_pooled, words)
            predicted = fused.argmax(dim=1)
            (gradient,) = torch.autograd.grad(fused.gather(1, predicted[:, None]).sum(), words)
        head = self.local_branch.fc
        scores = [gradient * local_pooled, gradient, head.weight[predicted] * local_pooled]
        return {
            "logits": torch.stack([self.resnet.fc(global_pooled), head(local_pooled), fused.detach()], dim=1),
            "word_scores": torch.stack(scores, dim=1),
            "attention": attention.detach(),
        }
