"""The residual add, with RMSNorm or LayerNorm of the sum."""
