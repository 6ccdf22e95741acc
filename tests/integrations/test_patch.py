"""What `patch_mamba_ssm` does to imports, with small packages in the place of mamba_ssm and causal_conv1d."""

import importlib
import importlib.metadata
import importlib.util
import inspect
import pickle
import sys
from importlib.machinery import PathFinder
from unittest import mock

import pytest
from packaging.version import Version

PACKAGES = ("mamba_ssm", "causal_conv1d")
SCAN = "mamba_ssm.ops.triton.ssd_combined"
INSTALLED = {
    "mamba_ssm/__init__.py": "__version__ = '2.2.4'\nfrom mamba_ssm import layer",
    "mamba_ssm/layer.py": (
        f"from {SCAN} import mamba_chunk_scan_combined\n"
        "try:\n from causal_conv1d import causal_conv1d_fn\nexcept ImportError:\n causal_conv1d_fn = None"
    ),
    "mamba_ssm/ops/triton/ssd_combined.py": (
        "def mamba_chunk_scan_combined(): pass\ndef mamba_split_conv1d_scan_combined(): pass\nhelper = 7"
    ),
    "user_model.py": f"from {SCAN} import mamba_chunk_scan_combined, mamba_chunk_scan_combined as baseline",
}


@pytest.fixture
def install(cpu, tmp_path, monkeypatch):
    """Writes files where they can be imported. Whatever this machine has of the two packages is hidden."""
    stock, hooks = PathFinder.find_spec, list(sys.meta_path)

    def find_spec(name, path=None, target=None):
        return stock(name, [str(tmp_path)] if name in PACKAGES else path, target)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        importlib.invalidate_caches()

    def forget():
        names = [name for name in sys.modules if name.partition(".")[0] in (*PACKAGES, "user_model")]
        return {name: sys.modules.pop(name) for name in names}

    monkeypatch.setattr(PathFinder, "find_spec", find_spec)
    monkeypatch.syspath_prepend(tmp_path)
    hidden = forget()
    yield write
    cpu.unpatch_mamba_ssm()
    forget()
    sys.modules.update(hidden)
    assert [hook for hook in sys.meta_path if hook not in hooks and cpu.__name__ in type(hook).__module__] == []


def imported(module, name):
    scope = {}
    exec(f"from {module} import {name}", scope)
    return scope[name]


def test_with_nothing_installed_every_import_gives_the_bundles_until_the_patch_is_undone(cpu, install):
    served = {
        SCAN: "mamba_chunk_scan_combined mamba_split_conv1d_scan_combined",
        "mamba_ssm.ops.triton.selective_state_update": "selective_state_update",
        "mamba_ssm.ops.triton.layernorm_gated": "rmsnorm_fn layernorm_fn RMSNorm LayerNorm",
        "mamba_ssm.ops.triton.layer_norm": "rms_norm_fn layer_norm_fn layer_norm_linear_fn",
        "causal_conv1d": "causal_conv1d_fn causal_conv1d_update",
        "causal_conv1d.causal_conv1d_interface": "causal_conv1d_fn causal_conv1d_update",
        "causal_conv1d.causal_conv1d_varlen": "causal_conv1d_varlen_states",
    }
    with cpu.patch_mamba_ssm():
        with cpu.patch_mamba_ssm():
            pass
        for module, names in served.items():
            assert all(imported(module, name) is getattr(cpu, name) for name in names.split())
        assert imported("mamba_ssm.ops.triton.layer_norm", "RMSNorm") is cpu.ResidualRMSNorm
        # These walk every module, and expect AttributeError of one that lacks a name.
        assert inspect.getmodule(inspect.currentframe()) is sys.modules[__name__]
        assert pickle.whichmodule(object(), "anything") == "__main__"
    assert [name for name in sys.modules if name.startswith(PACKAGES)] == []
    assert [importlib.util.find_spec(name) for name in PACKAGES] == [None, None]


@pytest.mark.parametrize(
    ("module", "name", "lacking"),
    [
        ("mamba_ssm", "Mamba2", "mamba_ssm.Mamba2"),
        ("mamba_ssm.models.mixer_seq_simple", "MambaLMHeadModel", "mamba_ssm.models"),
        ("mamba_ssm.ops.selective_scan_interface", "selective_scan_fn", "mamba_ssm.ops.selective_scan_interface"),
        (SCAN, "_mamba_chunk_scan_combined_fwd", f"{SCAN}._mamba_chunk_scan_combined_fwd"),
        ("causal_conv1d.cpp_functions", "causal_conv1d_fwd_function", "causal_conv1d.cpp_functions"),
    ],
)
def test_what_is_not_provided_says_so(cpu, install, module, name, lacking):
    cpu.patch_mamba_ssm()
    with pytest.raises(ImportError, match=f"^ssd-kernels does not provide {lacking}, and .* is not installed"):
        imported(module, name)
    with pytest.raises(AttributeError, match="ssd-kernels does not provide"):
        getattr(importlib.import_module(SCAN), name)


def test_probes_and_version_checks_pass_even_if_they_failed_before(cpu, install):
    from transformers.utils import import_utils

    def probes():
        return [import_utils.is_mamba_2_ssm_available(), import_utils.is_causal_conv1d_available()]

    with mock.patch.object(import_utils, "is_torch_cuda_available", lambda: True):
        assert probes() == [False, False]
        with cpu.patch_mamba_ssm():
            assert probes() == [True, True]
            for name, least in (("mamba-ssm", "2.2.6.post3"), ("causal_conv1d", "1.6.0")):  # megatron-core's
                claimed = importlib.metadata.version(name)
                assert Version(claimed) >= Version(least)
                assert importlib.import_module(name.replace("-", "_")).__version__ == claimed
            assert not any("ssd.kernels" in each.version for each in importlib.metadata.distributions())
        assert probes() == [False, False]


@pytest.mark.parametrize("before", (True, False))
def test_an_installed_package_keeps_its_other_names_and_gets_its_own_back(cpu, install, before):
    install(INSTALLED)
    if before:
        importlib.import_module("user_model")
    for _ in range(2):
        with cpu.patch_mamba_ssm():
            user, package, scan = map(importlib.import_module, ("user_model", "mamba_ssm", SCAN))
            assert all(
                each.mamba_chunk_scan_combined is cpu.mamba_chunk_scan_combined for each in (user, package.layer, scan)
            )
            assert package.layer.causal_conv1d_fn is cpu.causal_conv1d_fn
            assert (package.__version__, scan.helper) == ("2.2.4", 7)
            assert "helper = 7" in inspect.getsource(scan)
            assert (user.baseline is cpu.mamba_chunk_scan_combined) != before
            assert imported("mamba_ssm.ops.triton.layer_norm", "rms_norm_fn") is cpu.rms_norm_fn  # which it lacks
        assert package.layer.mamba_chunk_scan_combined is imported(SCAN, "mamba_chunk_scan_combined")
        assert scan.mamba_chunk_scan_combined.__module__ == SCAN and package.layer.causal_conv1d_fn is None
        assert (user.mamba_chunk_scan_combined is scan.mamba_chunk_scan_combined) == before
        assert not hasattr(package.ops.triton, "layer_norm")


def test_a_package_without_its_extension_is_served_and_names_the_cause(cpu, install):
    interface = "causal_conv1d.causal_conv1d_interface"
    install({"causal_conv1d/__init__.py": f"from {interface} import causal_conv1d_fn, causal_conv1d_update"})
    install({"causal_conv1d/causal_conv1d_interface.py": "import its_extension\ndef causal_conv1d_ref(): pass"})
    with cpu.patch_mamba_ssm():
        assert imported("causal_conv1d", "causal_conv1d_update") is cpu.causal_conv1d_update
        with pytest.raises(
            ImportError, match=r"does not provide .*causal_conv1d_ref, .*fails to import.*its_extension"
        ):
            imported(interface, "causal_conv1d_ref")
    with pytest.raises(ModuleNotFoundError, match="its_extension"):
        importlib.import_module("causal_conv1d")


def test_an_import_hook_that_asks_the_others_finds_the_installed_module(cpu, install, monkeypatch):
    class Tracer:
        def find_spec(self, name, path=None, target=None):
            others = (hook.find_spec(name, path) for hook in sys.meta_path if hook is not self)
            return next(filter(None, others), None)

    install(INSTALLED)
    monkeypatch.setattr(sys, "meta_path", [Tracer(), *sys.meta_path])
    with cpu.patch_mamba_ssm():
        assert imported(SCAN, "helper") == 7
        assert imported(SCAN, "mamba_chunk_scan_combined") is cpu.mamba_chunk_scan_combined


def test_a_folder_of_a_packages_name_is_no_installation(cpu, install):
    install({"causal_conv1d/README.md": ""})
    cpu.patch_mamba_ssm()
    assert imported("causal_conv1d", "causal_conv1d_fn") is cpu.causal_conv1d_fn


def test_a_module_that_has_given_up_on_the_packages_is_named(cpu, install):
    install({"user_model.py": INSTALLED["mamba_ssm/layer.py"].partition("\n")[2]})
    importlib.import_module("user_model")
    with pytest.warns(UserWarning, match="user_model.* Call patch_mamba_ssm.. before") as caught:
        cpu.patch_mamba_ssm()
    assert caught[0].filename == __file__


def test_a_second_bundle_is_refused(cpu, k, install):
    cpu.patch_mamba_ssm()
    with pytest.raises(RuntimeError, match="another bundle has patched"):
        k.patch_mamba_ssm()
