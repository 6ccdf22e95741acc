"""The checks of attention."""
