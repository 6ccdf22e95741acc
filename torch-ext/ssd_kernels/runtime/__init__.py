"""Targets, routes and the launcher. Nothing here knows an operation.

The build imports `targets`, `route`, `abi` and `compiler` on a machine without torch.
"""
