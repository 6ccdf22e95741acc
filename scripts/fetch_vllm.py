"""Fetches what the tests of the vLLM plug-in import, into a folder of the environment that is not on its path.

Each release of vLLM is unpacked without its compiled parts, and without its requirements, which include a GPU torch.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

FOLDER = Path(sys.prefix, "vllm")  # inside the environment, since some of it is compiled for that Python
RELEASES = {"0.26.0": (3, 10), "0.36.0": (3, 11)}  # and the oldest Python of each
OLDEST_KERNELS = "kernels==0.14.0"  # that pyproject.toml allows
# What importing a Mamba-2 model takes, beyond this project's own test environment.
IMPORTED = (
    "aiohttp blake3 cachetools cbor2 cloudpickle einops meteorjson msgspec openai openai-harmony pillow "
    "prometheus_client psutil py-cpuinfo pybase64 pyzmq requests uvloop"
)


def pip(*arguments: str) -> None:
    if subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=False).returncode:
        raise SystemExit(f"pip could not {' '.join(arguments)}")


def unpack_release(version: str, staging: Path) -> None:
    pip("download", "--no-deps", "--only-binary=:all:", "--no-cache-dir", f"--dest={staging}", f"vllm=={version}")
    with zipfile.ZipFile(next(staging.glob("*.whl"))) as wheel:
        names = [name for name in wheel.namelist() if name.endswith((".py", "/METADATA"))]
        wheel.extractall(staging / "files", names)


def main() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    packages = {"imported": IMPORTED.split(), "oldest-kernels": ["--no-deps", OLDEST_KERNELS, "kernels-data==0.14.0"]}
    for name in (*(version for version, python in RELEASES.items() if sys.version_info >= python), *packages):
        if not (FOLDER / name).exists():
            print(f"Fetching {name} into {FOLDER}", flush=True)
            with tempfile.TemporaryDirectory(dir=FOLDER) as staging:
                if name in packages:
                    pip("install", "--no-compile", "--no-warn-conflicts", f"--target={staging}/files", *packages[name])
                else:
                    unpack_release(name, Path(staging))
                Path(staging, "files").rename(FOLDER / name)


if __name__ == "__main__":
    main()
