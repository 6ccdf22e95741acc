"""Follows docs/adding-an-operation.md in a copy of the sources, and runs the new operation and its checks."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.docs import docs_pages
from tests.support.paths import ROOT

PAGE = ROOT / "docs/adding-an-operation.md"
# The edits that the page asks for in words.
REGISTRATIONS = (
    ("torch-ext/ssd_kernels/table.py", "\nROUTES:", "from .square import routes as square\n\nROUTES:"),
    ("torch-ext/ssd_kernels/table.py", "\nROUTES:", "_MODULES += [square]\n\nROUTES:"),
    ("torch-ext/ssd_kernels/__init__.py", "\n__all__", "from .square.op import square\n\n__all__"),
    ("harness/ssd_qualify/checks/suite.py", "\n_BY_OPERATION:", '_PLANS += ("square",)\n\n_BY_OPERATION:'),
)
USE = """
import json, torch, ssd_kernels as k
from ssd_qualify.checks import Options, plan, run_case

x = torch.tensor([3.0, -0.5], requires_grad=True)
k.square(x).sum().backward()
cases = plan(k.routes(), "interpreter", Options("interpreter", ("square",)))
print(json.dumps({
    "gradient": x.grad.tolist(),
    "explained": [choice.route for choice in k.explain(k.square, x)],
    "checks": {case.check: run_case(k, case, torch.device("cpu")).status for case in cases},
}))
"""


def follow_the_page(root, *edits):
    for folder in ("torch-ext", "harness"):
        shutil.copytree(ROOT / folder, root / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for block in docs_pages.python_blocks(PAGE):
        file = root / block.code.partition("\n")[0].removeprefix("# ")
        file.parent.mkdir(exist_ok=True)
        file.with_name("__init__.py").touch()
        file.write_text(block.code)
    for name, old, new in (*REGISTRATIONS, *edits):
        text = (root / name).read_text()
        assert text.count(old) == 1, (name, old)
        (root / name).write_text(text.replace(old, new))
    paths = os.pathsep.join([str(root / "torch-ext"), str(root / "harness"), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "PYTHONPATH": paths, "TRITON_INTERPRET": "1"}
    done = subprocess.run([sys.executable, "-c", USE], env=environment, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.interpreter
@pytest.mark.slow
def test_the_new_operation_works_and_passes_its_checks(tmp_path):
    assert follow_the_page(tmp_path) == {
        "gradient": [6.0, -1.0],
        "explained": ["square.fp32"],
        "checks": {"square.against_float64": "pass", "square.independence": "pass", "square.repeat": "pass"},
    }


@pytest.mark.interpreter
@pytest.mark.slow
def test_its_checks_catch_an_unwritten_element(tmp_path):
    fault = "torch-ext/ssd_kernels/square/square_kernel.py", "value, at < count", "value, at < count - 1"
    assert follow_the_page(tmp_path, fault)["checks"]["square.against_float64"] == "fail"
