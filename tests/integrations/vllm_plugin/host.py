"""A process that has imported one release of vLLM. It forks for each case, since a plug-in cannot be removed."""

import functools
import importlib.abc
import importlib.machinery
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import traceback
from pathlib import Path

import pytest

from ssd_qualify import bundle
from tests.support.paths import ROOT

FETCHED = Path(sys.prefix, "vllm")
_PATIENCE = 900  # seconds, only so that a deadlock ends
_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
_ENVIRONMENT.update(VLLM_NO_USAGE_STATS="1", VLLM_LOGGING_LEVEL="ERROR", CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="0")


def fetched(name):
    if not (FETCHED / name).exists():
        pytest.skip(f"needs {FETCHED / name}; run `make vllm`")
    return FETCHED / name


class Host:
    def __init__(self, version, folder, bundle_path):
        self.version, self._folder = version, folder
        self._paths = [str(path) for path in (folder, ROOT / "plugins", fetched(version))], str(fetched("imported"))
        # What installing the project would leave, so that vLLM finds the plug-in as it does for a user.
        declared = re.search(r'entry-points\."(.+)"\]\n(.+)', (ROOT / "pyproject.toml").read_text())
        (information := folder / "ssd_kernels-0.dist-info").mkdir()
        (information / "METADATA").write_text("Metadata-Version: 2.1\nName: ssd-kernels\nVersion: 0\n")
        (information / "entry_points.txt").write_text(f"[{declared[1]}]\n{declared[2].replace(chr(34), '')}\n")
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, *self._paths, folder, bundle_path))
        self._process.start()
        theirs.close()

    def run(self, case, environment, ranks=1, **options):
        """What the function `case` of cases.py returns on the first rank."""
        self._pipe.send((case, {name: str(value) for name, value in environment.items()}, ranks, options))
        assert self._pipe.poll(_PATIENCE), f"{case} hangs"
        failure, result = self._pipe.recv()
        if failure:
            pytest.fail(failure, pytrace=False)
        return result

    def close(self):
        self._process.terminate()
        self._process.join()


class _Anything(type):
    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return _Anything(name, (), {})


class _Unused(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Stands in for large packages that vLLM imports, and that no layer calls. Their every name is an empty class."""

    def find_spec(self, name, path, target=None):
        is_unused = name.partition(".")[0] in ("compressed_tensors", "llguidance", "xgrammar")
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_unused else None

    def exec_module(self, module):
        module.__getattr__ = functools.partial(_Anything.__getattr__, None)


def _serve(pipe, first, last, folder, bundle_path):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that the ranks are ended too
    sys.path[:] = [*first, *sys.path, last]
    sys.meta_path.append(_Unused())
    os.environ.pop("SSD_KERNELS_BUNDLE", None)
    os.environ.update(_ENVIRONMENT, VLLM_CACHE_ROOT=str(folder / "cache"))
    cases, context = importlib.import_module(".cases", __package__), multiprocessing.get_context("fork")
    bundle.load(bundle_path / "torch-cpu")  # once, since it has no bytecode
    while True:
        case, environment, ranks, options = pipe.recv()
        scratch, answers = Path(tempfile.mkdtemp(dir=folder)), context.SimpleQueue()
        arguments = answers, getattr(cases, case), environment, options
        children = [context.Process(target=_answer, args=(*arguments, rank, ranks, scratch)) for rank in range(ranks)]
        try:
            for child in children:
                child.start()
            results = {}
            while len(results) < ranks and not any(failure for failure, _ in results.values()):
                rank, *results[rank] = answers.get()
            pipe.send(next((result for result in results.values() if result[0]), results.get(0)))
        finally:
            for child in children:
                child.kill()
                child.join()


def _answer(answers, case, environment, options, rank, ranks, scratch):
    os.environ.update(environment)
    try:
        answers.put((rank, None, case((rank, ranks, scratch), **options)))
    except BaseException:
        answers.put((rank, f"on rank {rank}:\n{traceback.format_exc()}", None))
