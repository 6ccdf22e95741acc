"""CUDA kernels synchronise only through the helpers that order the generic and async proxies."""

import re

import pytest

from tests.support.paths import ROOT

CSRC = ROOT / "csrc"
HELPERS = CSRC / "ptx/mbarrier.cuh"
BARE_BARRIER = re.compile(r"__syncthreads|mbarrier\.arrive|\bbar(?:rier)?\.(?:sync|arrive|red)|fence\.proxy")


def with_includes(file):
    found = [file]
    for path in found:
        names = re.findall(r'#include "(.+)"', path.read_text())
        headers = (next(at for at in (path.parent / name, CSRC / name) if at.exists()).resolve() for name in names)
        found += [header for header in headers if header not in found]
    return found


USERS = sorted({path for file in CSRC.rglob("*.cu") if HELPERS in with_includes(file) for path in with_includes(file)})


def test_every_hopper_kernel_includes_the_helpers():
    assert set() < set(CSRC.glob("*/sm90/*.cu")) <= set(USERS)


@pytest.mark.parametrize("path", [path for path in USERS if path != HELPERS], ids=lambda path: path.name)
def test_a_kernel_with_tma_or_wgmma_has_no_barrier_of_its_own(path):
    assert not BARE_BARRIER.findall(re.sub(r"//.*", "", path.read_text()))


@pytest.mark.parametrize("helper", ["sync_block", "sync_warp", "mbarrier_arrive_after_wgmma"])
def test_a_helper_fences_before_it_signals(helper):
    wrappers = "".join(path.read_text() for path in CSRC.glob("ptx/*.cuh"))
    assert wrappers.count(f"DEVICE void {helper}(") == 1
    body = wrappers.split(f"DEVICE void {helper}(")[1].partition("{")[2]
    assert body.split()[0] == "fence_proxy_async();"
