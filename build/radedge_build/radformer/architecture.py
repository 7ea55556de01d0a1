"""RadFormer's widths and depths, as read from the shapes of its weights."""

from __future__ import annotations

from dataclasses import dataclass

from radedge_build.backbones import Backbone, Shapes, backbone_of, count_numbered

RELEASE_HEADS = 16  # The one size that leaves no trace in the weights.


@dataclass(frozen=True)
class Architecture:
    resnet: Backbone
    bagnet: Backbone
    layers: int
    hidden: int
    classes: int
    heads: int = RELEASE_HEADS

    def __post_init__(self) -> None:
        width = self.resnet.width
        if len(self.resnet.stages) != 4 or len(self.bagnet.stages) != 4:
            raise ValueError("the ResNet and BagNet must each have four stages")
        if self.bagnet.width != width:
            raise ValueError(f"BagNet's output width is {self.bagnet.width}, but the ResNet's is {width}")
        if self.heads < 1 or width % self.heads:
            raise ValueError(f"a width of {width} cannot be split into {self.heads} attention heads")
        if self.classes < 2:
            raise ValueError(f"it has {self.classes} class, and needs two or more")

    @classmethod
    def from_shapes(cls, shapes: Shapes, heads: int = RELEASE_HEADS) -> Architecture:
        """Raises ``KeyError`` with the name of a tensor that RadFormer has and ``shapes`` lacks."""
        encoder = "fusion_branch.encoder.enc_layers"
        return cls(
            resnet=backbone_of(shapes, "global_branch.net"),
            bagnet=backbone_of(shapes, "local_branch"),
            layers=count_numbered(shapes, encoder + ".{}.mha.W_q.weight"),
            hidden=shapes[f"{encoder}.0.cnn.k1convL1.weight"][0],
            classes=shapes["fusion_branch.dense.weight"][0],
            heads=heads,
        )
