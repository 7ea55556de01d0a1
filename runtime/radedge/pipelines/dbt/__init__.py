"""Breast tomosynthesis: YOLO detectors on every slice, then ProtoPNet on every finding."""
