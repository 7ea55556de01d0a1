"""The RadFormer pipeline for ultrasound."""
