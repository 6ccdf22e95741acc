"""Qualifies the routes of causal_conv1d_varlen_states."""
