"""Runs the locked actionlint with these arguments, fetching it once."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path

from toolchain import CACHE, read_lock, unpack_conda


def main() -> None:
    package = next(linter for linter in read_lock()["linters"] if linter["name"] == "actionlint")
    program = CACHE / f"actionlint-{package['sha256'][:16]}"
    if not program.exists():
        print(f"Fetching actionlint {package['version']} into {CACHE}", flush=True)
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as staging:
            (unpack_conda(package, Path(staging)) / "bin" / "actionlint").replace(program)
    # It would also run these two if they happened to be installed, and then give other verdicts on other machines.
    sys.exit(subprocess.run([program, "-shellcheck=", "-pyflakes=", *sys.argv[1:]], check=False).returncode)


if __name__ == "__main__":
    main()
