"""Qualifies the routes of the residual norms."""
