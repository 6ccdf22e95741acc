"""The checks of quantisation, the scaled product and `linear` in FP8."""
