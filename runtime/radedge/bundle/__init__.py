"""Bundles: a folder with a versioned manifest, ONNX graphs and their known answers."""

from radedge.bundle.folder import Bundle, GraphFile
from radedge.bundle.manifest import Manifest

__all__ = ["Bundle", "GraphFile", "Manifest"]
