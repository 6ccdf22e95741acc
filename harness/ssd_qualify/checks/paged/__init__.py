"""The checks of the paged functions. Each is held to the bits of a function that is held to float64."""
