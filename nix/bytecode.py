"""Writes the bytecode of what a compile step imports, for PYTHONPYCACHEPREFIX. Each would parse it all again."""

import importlib
import os
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.pycache_prefix, sys.dont_write_bytecode = os.environ["out"], False  # noqa: SIM112 (Nix's name)
    Path(sys.pycache_prefix).mkdir()
    importlib.import_module("compile_routes")
    if os.environ["PYTHONPATH"]:
        importlib.import_module("triton.compiler.code_generator")
