"""Softmax attention over dense, packed or paged keys. The build imports `routes` and the kernels without torch."""
