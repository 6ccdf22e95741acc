"""FP8: quantisation, and matrix products with scales."""
