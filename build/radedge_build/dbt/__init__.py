"""YOLO detectors and ProtoPNet: import and export."""
