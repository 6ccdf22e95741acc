"""The flake, on a copy whose route table is one tiny kernel in each language."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from ssd_qualify.audit import read_code_object
from tests.support.paths import ROOT

PACKAGE = "torch-ext/ssd_kernels"
TINY = {
    f"{PACKAGE}/table.py": "from .tiny.routes import ROUTES as ALL\nROUTES = {route.name: route for route in ALL}\n",
    f"{PACKAGE}/tiny/api.py": "",
    f"{PACKAGE}/tiny/routes.py": """
import time
from ..runtime.abi import Arg
from ..runtime.route import CudaSource, Route, TritonSource
from ..runtime.targets import NVIDIA
VALUE, SHARED = 7, 0
SOURCES = {
    "tiny.triton": TritonSource("tiny.fill_kernel", "fill", {"VALUE": VALUE}),
    "tiny.cuda": CudaSource("tiny/sm80/fill.cu", "fill", {"VALUE": VALUE}, 32, SHARED),
}
ARGS = (Arg("out", "*i64"),)
ROUTES = [Route(name, ("tiny.fill",), {}, source, ARGS, NVIDIA) for name, source in SOURCES.items()]
""",
    f"{PACKAGE}/tiny/fill_kernel.py": """
import triton
import triton.language as tl
@triton.jit
def fill(out, VALUE: tl.constexpr):
    tl.store(out, VALUE)
""",
    "csrc/tiny/sm80/fill.cu": 'extern "C" __global__ void fill(long long* out) { *out = VALUE; }\n',
    "csrc/other/sm80/other.cu": "",
    "csrc/other/other.cuh": "",
    "csrc/ptx/wrappers.cuh": "",
    "csrc/common/base.cuh": "",
    "README.md": "",
}
# The attributes that nix/with_nixpkgs.nix uses, with nothing behind them.
NIXPKGS_STAND_IN = """{ outputs = { self }: { legacyPackages.x86_64-linux = {
  runCommand = name: attributes: script:
    derivation (attributes // { inherit name; system = "x86_64-linux"; builder = "/bin/sh"; args = [ "-c" script ]; });
  mkShell = attributes: attributes;
  python312.withPackages = choose: choose { pip = "pip"; };
  lib = { makeLibraryPath = toString; fetchers.proxyImpureEnvVars = [ ]; };
  stdenv.cc.cc = "cc"; zlib = "zlib"; cacert = "cacert"; git = "git"; gnumake = "make";
}; }; }"""

pytestmark = pytest.mark.skipif(not shutil.which("nix"), reason="needs Nix")


def nix(flake, *command):
    return subprocess.run(
        [ROOT / "scripts/with-nix", *command], cwd=flake, capture_output=True, errors="replace", check=False
    )


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def steps(flake, package="default"):
    """Each derivation's path, by its name."""
    done = nix(flake, "nix", "eval", "--raw", f"path:{flake}#{package}.steps")
    assert done.returncode == 0, done.stderr
    return {path.split("-ssd-kernels-")[1].removesuffix(".drv"): path for path in done.stdout.split()}


def build(flake):
    return nix(flake, "nix", "build", "--no-link", f"path:{flake}")


@pytest.fixture
def flake(tmp_path):
    for folder in ("nix", f"{PACKAGE}/runtime"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("flake.nix", "flake.lock"):
        shutil.copy(ROOT / name, tmp_path)
    general = (ROOT / "build.toml").read_text().partition("[torch-noarch]")[0]
    config = general + '[torch-noarch]\ncuda_capabilities = ["8.0"]\nrocm_archs = []\n'
    for name, text in {**TINY, "build.toml": config}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


@pytest.mark.parametrize(
    ("file", "rebuilt"),
    [
        ("README.md", set()),
        ("csrc/other/sm80/other.cu", set()),
        ("csrc/other/other.cuh", set()),
        ("csrc/ptx/wrappers.cuh", {"1", "sm_80-tiny-cuda"}),
        ("csrc/common/base.cuh", {"1", "sm_80-tiny-cuda"}),
        ("nix/prefetch.py", set()),
        (f"{PACKAGE}/tiny/api.py", {"1"}),
        (f"{PACKAGE}/runtime/launcher.py", {"1"}),
        (f"{PACKAGE}/tiny/fill_kernel.py", {"1", "sm_80-tiny-triton"}),
        ("csrc/tiny/sm80/fill.cu", {"1", "sm_80-tiny-cuda"}),
        (f"{PACKAGE}/runtime/abi.py", {"1", "sm_80-tiny-triton", "sm_80-tiny-cuda"}),
    ],
)
def test_an_edit_rebuilds_only_what_reads_that_file(flake, file, rebuilt):
    before = steps(flake)
    (flake / file).write_text((flake / file).read_text() + "\n")
    assert {name for name, path in steps(flake).items() if path != before[name]} == rebuilt


@pytest.mark.slow
def test_an_operation_sees_the_routes_and_kernels_that_it_imports_and_has_no_step_for_a_missing_language(flake):
    user = flake / PACKAGE / "user"
    user.mkdir()
    (flake / "csrc/user").mkdir()
    (flake / "csrc/user/only_a_header.cuh").touch()
    (user / "routes.py").write_text(
        "from dataclasses import replace\n"
        "from ..tiny.routes import ROUTES as TINY, TritonSource\n"
        'ROUTES = [replace(TINY[0], name="user", source=TritonSource("user.call_kernel", "call"))]\n'
    )
    (user / "call_kernel.py").write_text(
        "import triton\nfrom ..tiny.fill_kernel import fill\n@triton.jit\ndef call(out):\n    fill(out, 3)\n"
    )
    done = build(flake)
    assert done.returncode == 0, done.stderr
    before = steps(flake)
    assert [name for name in before if "user" in name] == ["sm_80-user-triton"]
    edit(flake / PACKAGE / "tiny/fill_kernel.py", "out, VALUE)", "out, -VALUE)")
    assert steps(flake)["sm_80-user-triton"] != before["sm_80-user-triton"]


def test_online_is_the_default_package_with_fetchers_from_nixpkgs(flake, tmp_path_factory):
    nixpkgs = tmp_path_factory.mktemp("nixpkgs")
    (nixpkgs / "flake.nix").write_text(NIXPKGS_STAND_IN)

    def output(*command):
        done = nix(flake, "nix", *command, "--override-input", "nixpkgs", f"path:{nixpkgs}", "--no-write-lock-file")
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert output("eval", f"path:{flake}#online.outPath") == output("eval", f"path:{flake}#default.outPath")
    closure = output("show-derivation", "--recursive", f"path:{flake}#online")
    assert "prefetch.py --only ssd-kernels-python" in closure and "not in the Nix store yet" not in closure
    assert "make" in output("eval", f"path:{flake}#dev.packages")


def test_a_checkout_builds_from_elsewhere_and_passes_the_flake_check_without_nixpkgs(flake, tmp_path_factory):
    shutil.copytree(ROOT / "harness", flake / "harness", ignore=shutil.ignore_patterns("__pycache__"))
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.org")
    for command in (("init",), ("add", "."), (*identity, "commit", "-m", "All")):
        subprocess.run(["git", *command], cwd=flake, check=True, capture_output=True)
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    for command in (("build",), ("flake", "check", "--no-build")):
        done = nix(elsewhere, "nix", *command, "--offline", f"git+file://{flake}")
        assert done.returncode == 0, done.stderr
    assert sorted(path.name for path in (elsewhere / "result").iterdir()) == ["torch-cpu", "torch-cuda"]


def test_all_takes_every_known_target(flake):
    targets = {name.split("-")[0] for name in steps(flake, "all") if "-" in name}
    nvidia, cdna, rdna = "sm_80 sm_87 sm_90a sm_100 sm_110 sm_120", "gfx90a gfx942 gfx950", "gfx1030 gfx1100 gfx1201"
    assert targets == set(f"{nvidia} {cdna} {rdna}".split())


@pytest.mark.parametrize(
    ("name", "target"), [("sm_90a", "sm_90a"), ("sm_90", "sm_90a"), ("sm_89", "sm_80"), ("gfx90a", "gfx90a")]
)
def test_one_target_is_a_package_by_its_name_or_that_of_a_gpu(flake, name, target):
    assert {step.split("-")[0] for step in steps(flake, name) if "-" in step} == {target}
    assert set(steps(flake, name).values()) - set(steps(flake, "all").values()) == {steps(flake, name)["1"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "target", "abi_version"), [("sm_87", "sm_87", 7), ("sm_103", "sm_100", 8), ("sm_110", "sm_110", 8)]
)
def test_a_target_alone_is_assembled_from_the_ptx_of_sm_80_for_its_whole_family(flake, name, target, abi_version):
    done = nix(flake, "nix", "build", "--no-link", "--json", f"path:{flake}#{name}")
    assert done.returncode == 0, done.stderr
    objects = Path(json.loads(done.stdout)[0]["outputs"]["out"], "torch-cuda/objects")
    assert [folder.name for folder in objects.iterdir()] == [target]
    for language in ("triton", "cuda"):
        read = read_code_object((objects / target / f"tiny.{language}.cubin").read_bytes(), "fill")
        assert (read.target, read.abi_version, read.exclusive) == (target, abi_version, False)
    inputs = nix(flake, "nix-store", "--query", "--references", steps(flake, name)[f"{target}-tiny-triton"]).stdout
    assert steps(flake)["sm_80-tiny-triton"] in inputs and "-triton-3" not in inputs


@pytest.mark.slow
def test_a_rebuild_has_the_same_bits_until_a_timestamp_is_planted(flake):
    edit(flake / "build.toml", '"8.0"', '"8.0", "12.0"')
    honest = nix(flake, ROOT / "scripts/reproduce", f"path:{flake}#default")
    assert honest.returncode == 0, honest.stderr
    edit(flake / PACKAGE / "tiny/routes.py", "= 7,", "= time.time_ns(),")
    planted = nix(flake, ROOT / "scripts/reproduce", f"path:{flake}#default")
    assert planted.returncode != 0
    complaints = [line for line in planted.stderr.splitlines() if "may not be deterministic" in line]
    assert all(any(f"sm_80-tiny-{language}" in line for line in complaints) for language in ("triton", "cuda"))


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        (f"{PACKAGE}/tiny/routes.py", "7, 0", "7, 200_000", "needs 200000 bytes of shared memory"),
        ("csrc/tiny/sm80/fill.cu", 'extern "C" ', "", 'no extern "C" kernel named fill'),
        ("csrc/tiny/sm80/fill.cu", "VALUE", "MISSPELT", '"MISSPELT" is undefined'),
    ],
)
def test_a_bad_route_fails_the_build_with_its_cause(flake, file, old, new, message):
    edit(flake / file, old, new)
    done = build(flake)
    assert done.returncode != 0
    assert message in done.stderr


def test_without_the_toolchain_the_build_says_what_to_run(flake):
    lock = flake / "nix/toolchain.lock"
    edit(lock, json.loads(lock.read_text())["x86_64-linux"]["conda_tree_sha256"], "0" * 64)
    done = build(flake)
    assert done.returncode != 0
    assert "nix run .#prefetch" in done.stderr


def test_prefetch_starts_after_a_garbage_collection(flake, tmp_path_factory, monkeypatch):
    """In a store of its own. The second run finds the app in the evaluation cache."""
    place = tmp_path_factory.mktemp("private").resolve()
    private = {"NIX_STORE_DIR": "store", "NIX_STATE_DIR": "state", "NIX_LOG_DIR": "log", "XDG_CACHE_HOME": "cache"}
    for variable, name in private.items():
        monkeypatch.setenv(variable, str(place / name))
    monkeypatch.setenv("NIX_REMOTE", "local")
    monkeypatch.setenv("NIX_CONFIG", "store = local\nsandbox = false\nbuild-users-group =")
    assert nix(flake, "nix-store", "--add", "README.md").stdout.startswith(str(place / "store"))
    for _ in range(2):
        done = nix(flake, "nix", "run", f"path:{flake}#prefetch", "--", "--help")
        assert done.returncode == 0 and "toolchain.lock" in done.stdout, done.stderr
        assert nix(flake, "nix-store", "--gc").returncode == 0
        assert not any((place / "store").glob("*-nix"))
