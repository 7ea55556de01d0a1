"""ProtoPNets laid out and pickled as in Chen's code, on torchvision's own layers."""

import sys
import types
from collections import OrderedDict
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from torch import nn
from torchvision.models import densenet, vgg

from radedge.core import contrast
from support.detectors import phantom

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CROPS = np.stack([contrast.stretch(phantom(seed, (224, 224))) for seed in range(5)])
_HOMES = {"model": "PPNet", "vgg_features": "VGG_features"}
_HOMES["densenet_features"] = "DenseNet_features _DenseBlock _DenseLayer _Transition"


class Chen:
    """``backbone`` is vgg, vgg_bn or densenet. Prototype n is a patch of crop n."""

    def __init__(self, backbone, normalisation=((0.5,) * 3,) * 2, *, full_size=False):
        torch.manual_seed(0)
        self.mean, self.std = (torch.tensor(each).view(3, 1, 1) for each in normalisation)
        if backbone == "densenet":
            self.layers = densenet.DenseNet(*(() if full_size else (8, (2, 1, 3, 1), 16, 2))).features
            self.layers.final_relu = nn.ReLU()
        else:
            widths = vgg.cfgs["E"] if full_size else [8, "M", 8, "M", 16, 16, "M", 16, "M", 16, "M"]
            self.layers = vgg.make_layers(widths, backbone == "vgg_bn")
        width = self.layers(torch.zeros(2, 3, 32, 32)).shape[1]
        self.add_ons = nn.Sequential(nn.Conv2d(width, 16, 1), nn.ReLU(), nn.Conv2d(16, 16, 1), nn.Sigmoid())
        whole = nn.Sequential(self.layers, self.add_ons).requires_grad_(False)
        for module in whole.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight)
            elif isinstance(module, nn.BatchNorm2d):
                module.weight.uniform_(0.5, 1)
                module.bias.normal_(0, 0.2)
                module.momentum = 1.0
        self.patches(CROPS)
        whole.eval()
        self.prototypes = self.patches(CROPS[:4])[:, :, 3:4, 2:3].clone()
        self.identity = torch.eye(2).repeat_interleave(2, dim=0)
        self.last_layer = nn.Linear(4, 2, bias=False).requires_grad_(False)
        self.last_layer.weight.copy_(1.5 * self.identity.T - 0.5)

    def patches(self, crops):
        return self.add_ons(self.layers((torch.from_numpy(crops)[:, None] / 255 - self.mean) / self.std))

    def logits(self, crop):
        d = (self.patches(crop[None]) - self.prototypes).square().sum(dim=1).amin(dim=(1, 2))
        return self.last_layer(torch.log((d + 1) / (d + 1e-4)))

    def save(self, path, change=lambda net: None):
        """Its classes are then nowhere to be found."""
        modules, classes = {home: types.ModuleType(home) for home in _HOMES}, {}
        for home, names in _HOMES.items():
            for name in names.split():
                classes[name] = vars(modules[home])[name] = type(name, (nn.Module,), {"__module__": home})

        def copied(module):
            if not module._modules:
                return module
            copy = classes.get(type(module).__name__, nn.Sequential)()
            copy._modules = OrderedDict((name, copied(child)) for name, child in module.named_children())
            return copy

        net = classes["PPNet"]()
        net.features = classes["DenseNet_features" if hasattr(self.layers, "norm5") else "VGG_features"]()
        net.features.features, net.add_on_layers = copied(self.layers), self.add_ons
        net.prototype_vectors, net.last_layer = nn.Parameter(self.prototypes), self.last_layer
        net.ones, net.prototype_class_identity = nn.Parameter(torch.ones_like(self.prototypes)), self.identity
        net.img_size, net.epsilon, net.prototype_activation_function = 224, 1e-4, "log"
        change(net)
        with patch.dict(sys.modules, modules):
            torch.save(net, path)
        self.state = net.state_dict()
        return path

    @staticmethod
    def save_pictures(folder):
        folder.mkdir()
        np.save(folder / "bb10.npy", [(n, 96, 128, 64, 96, n // 2) for n in range(4)])
        for number, crop in enumerate(CROPS[:4]):
            Image.fromarray(crop).convert("RGBA").save(folder / f"prototype-img-original{number}.png")
        return folder
