"""Runs the ISA audit as a Nix builder, which must create its output to succeed."""

import os
import runpy
from pathlib import Path

if __name__ == "__main__":
    Path(os.environ["out"]).touch()  # noqa: SIM112 (Nix's name)
    runpy.run_module("ssd_qualify.audit", run_name="__main__")
