"""How a launch's arguments are bound by name, and where each NVIDIA target's compiler expects a tensor map."""

import importlib.util
from types import SimpleNamespace

import pytest
import torch

from ssd_qualify.audit import read_code_object
from tests.support.paths import ROOT

NIX = ROOT / "nix"
KERNEL = """
struct alignas(64) Map { long long words[16]; };
extern "C" __global__ void probe(const __grid_constant__ Map a, int i, const __grid_constant__ Map b, long long* out) {
  *out = a.words[i] + b.words[i];
}
"""


@pytest.fixture
def abi(k):
    return k.runtime.abi


@pytest.mark.parametrize("target", ["sm_80", "sm_87", "sm_90a", "sm_100", "sm_110", "sm_120"])
def test_tensor_maps_lie_where_the_locked_compiler_puts_them(k, abi, target, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(NIX)
    nvrtc, tools = importlib.import_module("nvrtc"), importlib.import_module("dev_bundle").cuda_tools(target)
    (tmp_path / "probe.cu").write_text(KERNEL)
    image, _ = nvrtc.compile_cubin(tools / "lib", tmp_path, "probe.cu", nvrtc.options(target, {}))
    arguments = abi.Arg("a", abi.TENSOR_MAP), abi.Arg("i", "i32"), abi.Arg("b", abi.TENSOR_MAP), abi.Arg("out", "*i64")
    packed = [(field.offset, field.size) for field in abi.layout(arguments, k.runtime.targets.TARGETS[target])]
    assert packed == [tuple(pair) for pair in read_code_object(image, "probe").parameters]


def test_keywords_become_values_in_the_order_of_the_arguments(abi):
    arguments = (
        *abi.args("out absent", "*fp32"),
        *abi.attributes("problem", abi.Arg("length", "i32"), *abi.args("A D", "*i16")),
        *abi.items("x", abi.Arg("x", "*bf16"), abi.Arg("x_row", "i64")),
        abi.Arg("eps", "fp32"),
        abi.FIRST_PROGRAM,
    )
    out, A = torch.ones(2), torch.ones(3)
    bind, problem = abi.binder("toy", arguments), SimpleNamespace(D=None, A=A, length=7)
    values = bind(eps=0.5, x=(4096, 24), problem=problem, absent=None, out=out)
    assert values == (out.data_ptr(), 0, 7, A.data_ptr(), 0, 4096, 24, 0.5)


def test_a_missing_unknown_or_positional_argument_is_refused(abi):
    bind = abi.binder("toy", abi.args("m n", "i32"))
    with pytest.raises(TypeError, match=r"toy.*'n'"):
        bind(m=1)
    with pytest.raises(TypeError, match=r"toy.*'k'"):
        bind(m=1, n=2, k=3)
    with pytest.raises(TypeError, match=r"toy.*positional"):
        bind(1, 2)


def test_flags_hold_their_codes_and_then_their_switches(abi):
    assert abi.flag_layout(3, 2) == (0, 2, 4, 64, 128)
    with pytest.raises(ValueError, match="15 codes of 2 bits and 2 switches do not fit"):
        abi.flag_layout(15, 2)


def test_every_operations_flags_have_room_for_more_dtypes(k, abi, monkeypatch):
    monkeypatch.setattr(abi, "CODE_BITS", 3)
    for folder, first in (("common", "SOFTPLUS"), ("conv", "SILU"), ("norm", "CENTRED"), ("state_update", "SOFTPLUS")):
        narrow = getattr(k, folder).routes
        wide = importlib.util.module_from_spec(narrow.__spec__)
        narrow.__spec__.loader.exec_module(wide)
        assert getattr(wide, first) ** 2 == getattr(narrow, first) ** 3


def test_the_cuda_kernels_read_the_dtype_codes_that_the_host_writes(abi):
    """They spell the codes out, so a further dtype would otherwise read as an absent tensor."""
    source = (ROOT / "csrc/common/dtypes.cuh").read_text()
    assert f"flags >> position & {2**abi.CODE_BITS - 1})" in source
    assert "enum DtypeCode { ABSENT, FP32, BFLOAT16, FLOAT16 };" in source
    assert abi.DTYPE_CODES == {"fp32": 1, "bf16": 2, "fp16": 3}
