"""A Mamba-2 layer from its input projection on. It has no routes: it is made of the other operations."""
