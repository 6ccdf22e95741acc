"""The Mamba-2 scan. The build imports `routes` and the kernels without torch."""
