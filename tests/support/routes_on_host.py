"""Runs the harness's checks on mma.sync routes whose source is compiled for the CPU, behind the bundle's host code."""

import contextlib
import functools
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

from ssd_qualify.case import Case
from ssd_qualify.checks import suite
from tests.support import cuda_on_host

MARKS = [
    pytest.mark.on_device,
    pytest.mark.skipif(torch.cuda.is_available(), reason="the harness runs these kernels on the GPU"),
    pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler"),
]


@functools.cache
def built(route, fault):
    def edit(text):
        assert text.count(fault) == 1, f"the source has {fault!r} {text.count(fault)} times"
        return text.replace(fault, fault.partition(";")[2])

    with tempfile.TemporaryDirectory() as folder:
        return cuda_on_host.build(route.source, Path(folder), edit if fault else str)


@contextlib.contextmanager
def on_host(k, names, fault=""):
    """Forces these routes. The first loses the statement with which the text `fault` begins."""
    modules = "runtime.abi", "runtime.dispatch", "runtime.launcher", "table"
    abi, dispatch, launcher, table = (sys.modules[f"{k.__name__}.{name}"] for name in modules)

    def interpret(route, grid, values, triton=launcher.interpret):
        if route.name not in names:
            return triton(route, grid, values)
        packer = abi.packer(abi.layout(route.args, k.runtime.targets.TARGETS["sm_80"]), len(route.args))
        return built(route, fault * (route is table.ROUTES[names[0]]))(*grid, packer.pack(*values))

    def unavailable(route, device, forced, stock=dispatch.unavailable):
        return None if forced and route.name in names else stock(route, device, forced)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(launcher, "interpret", interpret))
        stack.enter_context(mock.patch.object(dispatch, "unavailable", unavailable))
        for name in names:
            stack.enter_context(k.force_route(name))
        yield


def outcome(k, names, check, fault="", /, **params):
    with on_host(k, names, fault):
        return suite.run_case(k, Case(check, names[0], check, params, False), torch.device("cpu"))


def assert_passes(k, names, check, /, **params):
    result = outcome(k, names, check, **params)
    assert result.status == "pass", result.message
