"""One token of the recurrence, in place. The build imports `routes` and the kernels without torch."""
