"""mamba_ssm's kernels, and a way to pay for its autotuning in seconds and not in minutes."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import json
import math
import multiprocessing
import os
import sys
import time
import types
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from ssd_qualify.errors import Refusal

CHUNK_SIZES = (128, 256)
TUNING_MS = 20  # for each candidate; Triton's default is 100

_pending: list[dict[str, Any]] = []  # forked workers inherit it, so nothing needs to pickle


def location() -> list[str]:
    spec = importlib.util.find_spec("mamba_ssm")
    if spec is None or not spec.submodule_search_locations:
        raise Refusal("mamba_ssm is not on Python's path. benchmarks/README.md says how to get it; or pass --no-peer")
    return list(spec.submodule_search_locations)


@functools.cache
def module(name: str) -> types.ModuleType:
    """One of mamba_ssm.ops.triton. The package's `__init__`, which needs a compiled part, is skipped."""
    os.environ.setdefault("TRITON_CACHE_AUTOTUNING", "1")
    from triton.testing import do_bench

    if "mamba_ssm" not in sys.modules:
        package = types.ModuleType("mamba_ssm")
        package.__path__ = location()
        sys.modules["mamba_ssm"] = package
    found = importlib.import_module(f"mamba_ssm.ops.triton.{name}")
    for tuner in _autotuners():
        tuner.do_bench = functools.partial(do_bench, warmup=TUNING_MS / 4, rep=TUNING_MS)
    return found


def scan() -> Callable[..., Any]:
    function: Callable[..., Any] = module("ssd_combined").mamba_chunk_scan_combined
    return function


def state_update() -> Callable[..., Any]:
    function: Callable[..., Any] = module("selective_state_update").selective_state_update
    return function


def has_convolution() -> bool:
    """Whether the causal_conv1d package, which is CUDA C++, works here."""
    return module("ssd_combined").causal_conv1d_fn is not None


def report_convolution() -> dict[str, str]:
    """Says which convolution the peer has, for a report."""
    if has_convolution():
        return {"convolution": "causal_conv1d"}
    print("  causal_conv1d does not import, so the peer's layer uses this bundle's convolution, which has no peer")
    return {"convolution": "this bundle's"}


def convolution(k: types.ModuleType) -> types.ModuleType:
    """The causal_conv1d package. Without it, the bundle, whose kernels mamba_ssm's fused function then gets too."""
    if has_convolution():
        return importlib.import_module("causal_conv1d")
    passes = importlib.import_module(f"{k.__name__}.conv.passes")

    def forward(x: Any, weight: Any, bias: Any, seq_idx: Any, _initial: None, _final: None, silu: bool) -> Any:
        return passes.forward(passes.Call(x.mT, weight, bias, seq_idx, None, silu))[0].mT

    def backward(x: Any, weight: Any, bias: Any, d_out: Any, seq_idx: Any, *rest: Any) -> Any:
        _, _, dx, _, silu = rest
        call = passes.Call(x.mT, weight, bias, seq_idx, None, silu)
        return dx, *passes.backward(call, d_out.mT, None, dx=dx.mT)[1:]

    vars(module("ssd_combined")).update(causal_conv1d_fwd_function=forward, causal_conv1d_bwd_function=backward)
    return k


def skip_tuning() -> None:
    """Leave each kernel its smallest tile, where speed does not matter."""
    scan()
    for tuner in _autotuners():
        tuner.configs = [min(tuner.configs, key=lambda config: math.prod(config.kwargs.values()))]


def _autotuners() -> list[Any]:
    from triton.runtime import Autotuner

    modules = [module for name, module in list(sys.modules.items()) if name.startswith("mamba_ssm.")]
    found = {id(value): value for module in modules for value in vars(module).values() if isinstance(value, Autotuner)}
    return list(found.values())


def precompile(calls: Iterable[Callable[[], Any]], of: str = "ssd_combined") -> None:
    """Compile into Triton's disk cache, on every core, the kernels that these calls would compile one by one."""
    start = time.monotonic()
    module(of)  # its autotuners must exist before they can be turned off
    _pending[:] = _record(calls)
    if not _pending:
        return
    from triton.runtime import driver
    from triton.runtime.cache import triton_key

    triton_key()  # slow, and the workers inherit it
    work = functools.partial(_compile, driver.active.get_current_target())
    with ProcessPoolExecutor(
        min(len(_pending), len(os.sched_getaffinity(0))), multiprocessing.get_context("fork")
    ) as pool:
        problems = [problem for problem in pool.map(work, range(len(_pending))) if problem]
    print(f"  compiled {len(_pending) - len(problems)} of mamba_ssm's kernels in {time.monotonic() - start:.0f} s")
    if problems:
        print(f"  {len(problems)} are left to its autotuner; the first: {problems[0]}")


def _record(calls: Iterable[Callable[[], Any]]) -> list[dict[str, Any]]:
    """Make the calls with compiling and tuning turned off. Their results are garbage, and leave no trace."""
    from triton import knobs

    requests = {}

    def instead_of_compiling(*, fn: Any, compile: dict[str, Any], **_: Any) -> bool:
        requests[fn.name, str(compile["key"])] = {**compile, "function": fn.jit_function}
        return True

    def instead_of_timing(launch: Callable[[], None], quantiles: Any) -> list[float]:
        launch()
        return [1.0, 1.0, 1.0]

    saved = [(tuner, dict(tuner.cache), tuner.cache_results, tuner.do_bench) for tuner in _autotuners()]
    knobs.runtime.jit_cache_hook = instead_of_compiling
    try:
        for tuner, *_ in saved:
            tuner.cache_results, tuner.do_bench = False, instead_of_timing
        for call in calls:
            call()
    finally:
        knobs.runtime.jit_cache_hook = None
        for tuner, *state in saved:
            tuner.cache, tuner.cache_results, tuner.do_bench = state
    return list(requests.values())


def _compile(target: Any, index: int) -> str | None:
    """Runs in a forked worker, which never touches the GPU."""
    import triton
    from triton.compiler import ASTSource

    request = _pending[index]
    options = json.loads(request["specialization_data"])["options"]
    options = {name: tuple(value) if isinstance(value, list) else value for name, value in options.items()}
    source = ASTSource(request["function"], request["signature"], request["constants"], request["configs"][0])
    try:
        kernel = triton.compile(source, target=target, options=options)
        triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)  # a C compiler's work, also cached
    except Exception as error:
        return repr(error)[:300]
    return None
