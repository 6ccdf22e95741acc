"""The causal depthwise convolution in front of the scan, over whole sequences and from a cached state."""
