"""RMSNorm and LayerNorm, gated and grouped. The build imports `routes` and the kernels without torch."""
