"""Qualifies the routes of the 2-D convolution."""
