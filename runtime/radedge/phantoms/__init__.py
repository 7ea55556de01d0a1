"""Made-up scans with known lesions, for the demo and for training its weights."""
