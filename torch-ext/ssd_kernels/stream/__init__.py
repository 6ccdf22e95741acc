"""Exact streaming: a cache whose outputs have the bits of one scan over the whole sequence."""
