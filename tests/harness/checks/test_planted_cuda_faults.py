"""The checks can fail for CUDA C++ too: a route is compiled with a fault, and its case must catch that on a GPU."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import torch

from ssd_qualify.audit.report import audit
from ssd_qualify.checks import Options, plan
from ssd_qualify.run import tasks
from ssd_qualify.run.runner import Runner
from tests.faults.cuda_catalogue import CUDA_FAULTS, UNFENCED_LDMATRIX
from tests.support.harness import replace_code
from tests.support.paths import ROOT

TARGET = "sm_90a"
HANG_SECONDS = 30

each_fault = pytest.mark.parametrize("fault", CUDA_FAULTS, ids=lambda fault: fault.name)
on_hopper = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.version.hip or torch.cuda.get_device_capability() != (9, 0),
    reason="needs a Hopper GPU",
)


def case_of(fault, variant):
    return {case.id: case for case in plan(variant.routes_on(TARGET), TARGET, Options("full"))}[fault.case]


def compiled(fault, folder):
    """A bundle of one route, compiled from faulty sources."""
    for part in ("csrc", "torch-ext", "nix"):
        shutil.copytree(ROOT / part, folder / part)
    shutil.copy(ROOT / "build.toml", folder)
    source = folder / "csrc" / fault.file
    source.write_text(source.read_text().replace(fault.correct, fault.faulty))
    build = [sys.executable, folder / "nix" / "dev_bundle.py", folder / "built", "--targets", TARGET]
    subprocess.run([*build, "--routes", fault.route], check=True)
    return folder / "built"


def planted(fault, variant, folder):
    """A copy of the variant with that route in place of its own."""
    built, copy = compiled(fault, folder) / variant.path.name, folder / variant.path.name
    subprocess.run(["cp", "-R", "--no-preserve=mode", variant.path, copy], check=True)
    entry = json.loads((built / "manifest.json").read_text())["routes"][fault.route]["objects"][TARGET]
    replace_code(copy, fault.route, TARGET, (built / entry["file"]).read_bytes(), **entry)
    return copy, entry["sha256"]


def result_of(fault, variant, folder):
    copy, sha256 = planted(fault, variant, folder)
    results = []
    with Runner(tasks.Setup({"cuda": copy}, "cuda:0", 1), 1, HANG_SECONDS) as runner:
        runner.start()
        case = case_of(fault, variant)
        runner.run([case], {case.route: "cuda"}, lambda _, result: results.append(result))
    (result,) = results
    assert not result.launches or sha256 in [launch["sha256"] for launch in result.launches]
    return result


@pytest.mark.parametrize("fault", [*CUDA_FAULTS, UNFENCED_LDMATRIX], ids=lambda fault: fault.name)
def test_the_fault_can_be_planted_and_has_its_case(variants, fault):
    assert (ROOT / "csrc" / fault.file).read_text().count(fault.correct) == 1
    assert variants["cuda"].routes[fault.route]["language"] == "cuda"
    assert case_of(fault, variants["cuda"]).route in variants["cuda"].routes


def test_the_audit_finds_a_dropped_fence_after_ldmatrix(tmp_path):
    (problem,) = audit(compiled(UNFENCED_LDMATRIX, tmp_path))["problems"]
    assert "can overtake an ldmatrix" in problem


@pytest.mark.gpu
@on_hopper
def test_a_route_compiled_with_no_fault_passes(variants, tmp_path):
    result = result_of(CUDA_FAULTS[0]._replace(faulty=CUDA_FAULTS[0].correct), variants["cuda"], tmp_path)
    assert result.status == "pass", result.message


@pytest.mark.gpu
@on_hopper
@each_fault
def test_the_fault_is_caught(variants, tmp_path, fault):
    result = result_of(fault, variants["cuda"], tmp_path)
    print(result.message)
    assert result.status == "fail" and re.search(fault.symptom, result.message), result
