"""Convolution, prefill and decode over pools of states that an engine owns. The build imports this without torch."""
