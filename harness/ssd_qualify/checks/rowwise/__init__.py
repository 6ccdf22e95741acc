"""The checks of the row-wise functions."""
