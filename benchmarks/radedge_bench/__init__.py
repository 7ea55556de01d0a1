"""Timing radedge beside PyTorch."""
