"""Unpacks wheels inside Nix: unpack_wheels.py LOADER PATCHELF WHEEL..."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

# Profilers, and programs that neither the build nor the audit runs.
UNUSED = re.compile(r"/cupti|libproton|\.alt\.so|^triton/(plugins|instrumentation)/|/bin/")
PROGRAMS = ("nvidia/cu13/bin/ptxas", "triton/backends/nvidia/bin/nvdisasm")


def main(loader: str, patchelf: str, *wheels: str) -> None:
    out = Path(os.environ["out"])  # noqa: SIM112 (Nix's name)
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(
                out, [name for name in archive.namelist() if name in PROGRAMS or not UNUSED.search(name)]
            )
    for program in (out / name for name in PROGRAMS):
        if program.exists():
            program.chmod(0o755)
            # They ask for /lib64's loader, which the sandbox lacks.
            subprocess.run([loader, patchelf, "--set-interpreter", loader, program], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
