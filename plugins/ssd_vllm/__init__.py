"""Serves vLLM's Mamba-2 layers with a bundle. vLLM calls `register` in each of its processes.

vLLM only logs a plug-in that fails to import, so this module imports nothing that could fail.
"""

from __future__ import annotations

import os

VARIABLE = "SSD_KERNELS_BUNDLE"


class Unsupported(RuntimeError):
    """Stops vLLM's start, with the reason."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason if reason.startswith(VARIABLE) else f"{VARIABLE} is set, but {reason}")


def register() -> None:
    if not os.environ.get(VARIABLE):
        return
    from . import support

    support.check_release()  # first, since the rest imports names that another release may lack
    from . import layers

    layers.register()
