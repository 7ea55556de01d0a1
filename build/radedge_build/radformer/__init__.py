"""RadFormer (Basu et al., Medical Image Analysis 83, 2023), from checkpoint to bundle."""
