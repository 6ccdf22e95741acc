"""A wheel, and an install from git, each used outside the checkout. Nothing is downloaded: both borrow this torch."""

import json
import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support.paths import RELEASED, ROOT

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", "--no-cache-dir"]
OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation"]
USE = """
import json, ssd_kernels, ssd_qualify, torch
product = ssd_kernels.gemm(torch.ones(1, 3), torch.full((3, 2), 2.0)).tolist()
print(json.dumps([product, ssd_kernels.__file__, ssd_qualify.__file__]))
"""


def call(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "TRITON_INTERPRET")}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def package_files(*packages):
    files = [(package.parent, file) for package in packages for file in package.rglob("*") if file.is_file()]
    return {file.relative_to(top) for top, file in files if "__pycache__" not in file.parts}


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_an_install_works_outside_the_checkout(tmp_path, source):
    pytest.importorskip("setuptools", "77")
    checkout, place = tmp_path / "checkout", tmp_path / "environment"
    for folder in ("harness", "plugins", "torch-ext"):
        shutil.copytree(ROOT / folder, checkout / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, checkout)
    expected = package_files(checkout / "torch-ext/ssd_kernels", checkout / "harness/ssd_qualify")
    if source == "wheel":
        call(*PIP, "wheel", *OFFLINE, ".", cwd=checkout)
        (requirement,) = checkout.glob("*.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
        for words in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Sources"]):
            call(*git, *words, cwd=checkout)
        requirement = f"git+{checkout.as_uri()}"

    venv.create(place, symlinks=True)
    packages = next(place.glob("lib/python*/site-packages"))
    # As plain paths, these leave out the hooks of an editable install, which would lead back to the checkout.
    borrowed = [path for path in sys.path if path.endswith("-packages")] + site.getsitepackages()
    (packages / "borrowed.pth").write_text("\n".join(borrowed))
    python = place / "bin/python"
    call(python, *PIP[1:], "install", *OFFLINE, "--ignore-installed", "--no-compile", requirement, cwd=tmp_path)
    shutil.rmtree(checkout)

    assert package_files(packages / "ssd_kernels", packages / "ssd_qualify") == expected
    product, *modules = json.loads(call(python, "-c", USE, cwd=tmp_path))
    assert product == [[6, 6]] and all(Path(module).is_relative_to(packages) for module in modules)
    call(place / "bin/ssd-qualify", "report", RELEASED / "interpreter.json", "-o", "report.html", cwd=tmp_path)
    assert "PASSED" in (tmp_path / "report.html").read_text()
