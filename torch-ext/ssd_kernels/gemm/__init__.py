"""Matrix products. The build imports `routes` and the kernels without torch."""
