"""Unpacks wheels inside Nix: unpack_wheels.py LOADER PATCHELF WHEEL..."""

import os
import re
import subprocess
import sys
import zipfile
from collections.abc import Iterable
from pathlib import Path

# Profilers, and programs and libraries that neither the build nor the audit runs.
UNUSED = re.compile(r"/cupti|libproton|\.alt\.so|^triton/(plugins|instrumentation)/|(^|/)bin/|^(nvvm|include)/")
PROGRAMS = ("bin/ptxas", "triton/backends/nvidia/bin/nvdisasm")
# CUDA 12 has a folder for each wheel, and CUDA 13 one for all.
NVIDIA_FOLDER = re.compile(r"^nvidia/[^/]+/")


def unpack(wheels: Iterable[Path], out: Path) -> list[Path]:
    """NVIDIA's files go straight into bin/ and lib/. Returns the programs."""
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            for member in archive.infolist():
                member.filename = name = NVIDIA_FOLDER.sub("", member.filename)
                if name in PROGRAMS or (name and not UNUSED.search(name)):
                    archive.extract(member, out)
    programs = [out / name for name in PROGRAMS if (out / name).exists()]
    for program in programs:
        program.chmod(0o755)
    return programs


def main(loader: str, patchelf: str, *wheels: str) -> None:
    out = Path(os.environ["out"])  # noqa: SIM112 (Nix's name)
    for program in unpack(map(Path, wheels), out):
        # They ask for /lib64's loader, which the sandbox lacks.
        subprocess.run([loader, patchelf, "--set-interpreter", loader, program], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
