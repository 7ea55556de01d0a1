"""Tests and times the engines on the machine at hand, with phantoms, for `doctor --test` and `compile`."""
