"""Fixtures for testing the built bundle. Nothing here changes the environment that other tests see.

A test marked `on_device` takes `k` (the loaded bundle) and `device`. It runs here on the GPU if there is one,
and otherwise in a subprocess under Triton's interpreter, where its other arguments arrive by pickle.
"""

import multiprocessing
import os
import shutil
import signal
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "harness"))

from ssd_qualify import bundle, host  # noqa: E402
from ssd_qualify.emulator.disassembler import find_objdump  # noqa: E402
from ssd_qualify.errors import Refusal  # noqa: E402
from ssd_qualify.run import interpreter  # noqa: E402

BUNDLE = Path(os.environ.get("SSD_KERNELS_BUNDLE") or ROOT / "result")
INTERPRETER_POOL = pytest.StashKey[ProcessPoolExecutor]()


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only the first case of each test that is not `slow`")


def pytest_configure(config):
    config.addinivalue_line("markers", "on_device: runs on the GPU, or without one in an interpreter subprocess")
    config.addinivalue_line("markers", "gpu: needs a GPU")
    config.addinivalue_line("markers", "interpreter: starts Triton's interpreter, which needs numpy")
    config.addinivalue_line("markers", "emulator: uses the emulator of AMD GPUs, which needs LLVM")
    config.addinivalue_line("markers", "slow: its first case takes about 4 s or more, so --quick leaves it out")


@pytest.hookimpl(trylast=True)  # after -k and -m have chosen
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--quick"):
        return
    first = {}
    for item in items:
        if not item.get_closest_marker("slow"):
            first.setdefault((item.parent, item.originalname), item)
    kept = set(first.values())
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = first.values()


def pytest_unconfigure(config):
    if INTERPRETER_POOL in config.stash:
        config.stash[INTERPRETER_POOL].shutdown(cancel_futures=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    try:
        if item.get_closest_marker("interpreter") or _is_interpreted(item):
            host.require_interpreter()
        if item.get_closest_marker("emulator"):
            find_objdump()
    except Refusal as refusal:
        pytest.skip(str(refusal))


@pytest.fixture(scope="session")
def bundle_path():
    """The real path of the bundle under test: `result`, or SSD_KERNELS_BUNDLE."""
    try:
        bundle.read_variants(BUNDLE)
    except Refusal as refusal:
        pytest.fail(str(refusal), pytrace=False)
    return bundle.bundle_root(BUNDLE)


@pytest.fixture(scope="session")
def variants(bundle_path):
    """The bundle's variants by backend, each with its `path` and `manifest`."""
    return bundle.read_variants(bundle_path)


@pytest.fixture(scope="session")
def k(bundle_path):
    """The GPU variant for this torch, loaded through `kernels`. A CPU-only torch gets torch-cuda."""
    return _load()


@pytest.fixture(scope="session")
def cpu():
    """The torch-cpu variant, loaded through `kernels`."""
    if not (BUNDLE / "torch-cpu").is_dir():
        pytest.fail(f"{BUNDLE} has no torch-cpu; run `nix build`", pytrace=False)
    return bundle.load((BUNDLE / "torch-cpu").resolve())


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture(scope="session")
def libcuda(tmp_path_factory):
    """A stand-in for the driver, which runs nothing. `libcuda.behind(k)` puts the bundle on it."""
    from tests.stand_ins.libcuda import Driver

    if not shutil.which("cc") or torch.version.hip:
        pytest.skip("needs a C compiler, and the torch-cuda variant")
    return Driver(tmp_path_factory.mktemp("cuda"))


@pytest.fixture
def driver(libcuda, k):
    with libcuda.behind(k):
        yield libcuda


@pytest.fixture
def harness(bundle_path, tmp_path, monkeypatch, capsys):
    """The command line, on a small bundle in a private store and a stand-in GPU."""
    from tests.support.harness import Harness

    return Harness(bundle_path, tmp_path, monkeypatch, capsys)


@pytest.fixture
def ctrl_c():
    """SIGINT raises KeyboardInterrupt, even in a background job, which starts with it ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not _is_interpreted(pyfuncitem):
        return None
    stash = pyfuncitem.config.stash
    if INTERPRETER_POOL not in stash:
        stash[INTERPRETER_POOL] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_interpreter)
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    if "k" in arguments:
        arguments["k"] = None  # a module cannot be pickled; the subprocess loads its own
    try:
        verdict, text = stash[INTERPRETER_POOL].submit(_call, pyfuncitem.obj, arguments).result()
    except BrokenProcessPool:
        del stash[INTERPRETER_POOL]
        verdict, text = "fail", "the interpreter's process died, most likely of an access out of bounds"
    if verdict == "skip":
        pytest.skip(text)
    if verdict == "fail":
        pytest.fail(text, pytrace=False)
    return True


def _is_interpreted(item):
    return item.get_closest_marker("on_device") is not None and not torch.cuda.is_available()


def _load():
    variants = {name: variant for name, variant in bundle.read_variants(BUNDLE).items() if name != "cpu"}
    return bundle.load((variants.get("rocm" if torch.version.hip else "cuda") or next(iter(variants.values()))).path)


def _start_interpreter():
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)
    interpreter.fix_order_of_sums()


def _call(test, arguments):
    try:
        test(**({**arguments, "k": _load()} if "k" in arguments else arguments))
    except pytest.skip.Exception as skipped:
        return "skip", str(skipped)
    except (Exception, pytest.fail.Exception):
        return "fail", traceback.format_exc()
    return "pass", ""
