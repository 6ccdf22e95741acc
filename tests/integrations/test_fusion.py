"""`Fusion`: what it folds, what it says of the rest, and that a compiled function keeps its meaning."""

import random

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.support.gemm_cases import normal, products

SHAPES = {"x": (2, 3, 8), "w": (8, 8), "b": (8,), "r": (2, 3, 8)}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Graphs:
    """A backend that notes the operators of each forward graph."""

    def __init__(self):
        self.operators = []

    def __call__(self, module, inputs):
        def note(graph, _):
            self.operators += [str(node.target).split(".")[1] for node in graph.graph.nodes if "." in str(node.target)]
            return make_boxed_func(graph)

        return aot_autograd(fw_compiler=note, bw_compiler=lambda graph, _: make_boxed_func(graph))(module, inputs)


def with_gradients(function, shapes=SHAPES, dtype=torch.float32):
    leaves = [normal(seed, *shape, dtype=dtype).requires_grad_() for seed, shape in enumerate(shapes.values())]
    out = function(*(leaf.clone() for leaf in leaves))
    upstream = normal(9, *out.shape, dtype=out.dtype)
    return out, torch.autograd.grad(out, leaves, upstream, allow_unused=True, materialize_grads=True)


def records_of(k, function, **settings):
    """Having checked the result, its strides and the gradients, and that torch computes no product that is served."""
    fusion = k.Fusion(then=(graphs := Graphs()))
    found, wanted = with_gradients(torch.compile(function, backend=fusion, **settings)), with_gradients(function)
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)
    assert found[0].stride() == wanted[0].stride()
    if all(record.served for record in fusion.records):
        assert not {"mm", "addmm", "bmm"} & set(graphs.operators)
        assert graphs.operators.count("gemm") == len(fusion.records)
    return fusion.records


def in_place(x, w, b, r):
    y = functional.silu(functional.linear(x, w, b), inplace=True)
    y += r
    return y


def written_between(x, w, b, r):
    y = x.detach() @ w.detach()
    x[0].add_(1)
    return y + x


def mode_between(x, w, b, r):
    with torch.no_grad():
        y = x @ w
    return y + r


def into_the_other(x, w, b, r):
    r += x @ w
    return r


def augmented(x, w, b, r):
    y = x
    y @= w
    return y + x


ADD, MUL = "residual (add)", "residual (mul)"
# A function, and for each product what is folded and a part of the reason.
CASES = {
    "all": (
        lambda x, w, b, r: r * functional.silu(b + 0.5 * (x @ w) / 4).clamp(max=0.25),
        [(("scale", "bias", "silu", "clamp", MUL), "")],
    ),
    "in place": (in_place, [(("bias", "silu", ADD), "")]),
    "views and an idle dropout": (
        lambda x, w, b, r: r + functional.dropout(torch.addmm(b, x.view(6, 8), w).view(2, 3, 8), training=False),
        [(("bias", ADD), "")],
    ),
    "a gate": (
        lambda x, w, b, r: functional.silu(x @ w.T) * (r @ w),
        [(("silu", MUL), ""), ((), "another product")],
    ),
    "a batch": (lambda x, w, b, r: (x[:, None] @ r.mT * 0.125).softmax(-1), [(("scale",), "softmax follows")]),
    "a broadcast residual": (lambda x, w, b, r: (x @ w + r[:1]).relu(), [((ADD,), "no activation after its residual")]),
    "a transposed residual": (lambda x, w, b, r: w.T + r.view(6, 8).T @ x.view(6, 8), [((ADD,), "")]),
    "a row of another width": (lambda x, w, b, r: (x @ w).view(12, 4) + b[:4], [((ADD,), "")]),
    "one flattened row": (
        lambda x, w, b, r: ((x[0, :1] @ w).flatten() + b).relu(),
        [((ADD,), "no activation after its residual")],
    ),
    "a vector": (lambda x, w, b, r: (x[0, 0] @ w + b).relu(), [(("bias", "relu"), "")]),
    "@=": (augmented, [((ADD,), "")]),
    "NumPy's keywords": (lambda x, w, b, r: torch.add(x1=torch.matmul(x1=x, x2=w), x2=r), [((ADD,), "")]),
    "a checkpoint": (
        lambda x, w, b, r: checkpoint(lambda x: functional.gelu(x @ w + b), x, use_reentrant=False),
        [(("bias", "gelu"), "")],
    ),
    "a late scale": (lambda x, w, b, r: functional.linear(x, w, b) * 2, [(("bias",), "no scale after its bias")]),
    "tanh": (lambda x, w, b, r: functional.gelu(x @ w, approximate="tanh"), [((), "by erf")]),
    "two uses": (lambda x, w, b, r: (y := x @ w + b).relu() + y, [(("bias",), "2 uses")]),
    "a square": (lambda x, w, b, r: (y := x @ w) * y, [((), "both of its operands")]),
    "a larger sum": (lambda x, w, b, r: x[0] @ w + r, [((), "broadcasts the product")]),
    "an alpha": (lambda x, w, b, r: torch.add(x @ w, r, alpha=2), [((), "`alpha`")]),
    "a quotient": (lambda x, w, b, r: b.exp() / (x.exp() @ w.exp()), [((), "not its first operand")]),
    "a write between": (written_between, [((), "may write to an operand")]),
    "a mode between": (mode_between, [((), "side effects")]),
    "into the other": (into_the_other, [((), "not its first operand")]),
}


@pytest.mark.parametrize("name", CASES)
def test_what_is_folded_and_why_no_more(cpu, name):
    function, expected = CASES[name]
    for record, (folded, reason) in zip(records_of(cpu, function, fullgraph=True), expected, strict=True):
        assert record.served and record.folded == folded and record.place.startswith("test_fusion.py:"), record
        assert reason in record.reason if reason else not record.reason, record


def test_the_bundles_own_linear_takes_an_epilogue(cpu):
    (record,) = records_of(cpu, lambda x, w, b, r: cpu.linear(x, w, b).relu() + r, fullgraph=True)
    assert record.folded == ("bias", "relu", ADD)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, w, b, r: x.double() @ w.double(), "torch.float64"),
        (lambda x, w, b, r: x @ b, "by a vector"),
        (lambda x, w, b, r: torch.einsum("btk,kn->btn", x, w), "write it with matmul"),
        (lambda x, w, b, r: torch.ops.aten.linear.default(x, w), "linear is not served"),
        (lambda x, w, b, r: torch.linalg.multi_dot([x[0], w, w]), "multi_dot is not served"),
    ],
)
def test_a_product_that_is_left_to_torch_is_named_in_a_warning(cpu, function, reason):
    with pytest.warns(UserWarning, match=f"left to torch; .*{reason}"):
        (record,) = records_of(cpu, function)
    assert not record.served


@pytest.mark.parametrize(
    "make", (lambda: nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), lambda: nn.GRUCell(8, 8))
)
@pytest.mark.parametrize("is_training", (False, True))
def test_a_module_that_hides_its_products_is_named_in_a_warning(cpu, make, is_training):
    module, x = make().train(is_training), normal(0, 2, 3, 8)
    with torch.no_grad(), pytest.warns(UserWarning, match="left to torch; .*(attention|encoder_layer|gru_cell)"):
        torch.compile(lambda x: module(x), backend=cpu.Fusion(then="aot_eager"))(
            x[0] if isinstance(module, nn.GRUCell) else x
        )


def test_the_bundles_own_products_say_why_they_take_no_more(cpu):
    def function(x, w, counts):
        x = cpu.grouped_gemm(cpu.gemm(x, w, activation="relu") + x, w[None], counts).relu()
        y = x @ w
        cpu.gemm(w, w, out=x)
        return y + x

    fusion, given = cpu.Fusion(then="aot_eager"), (normal(0, 8, 8), normal(1, 8, 8), torch.tensor([8]))
    torch.testing.assert_close(torch.compile(function, backend=fusion, fullgraph=True)(*given), function(*given))
    for record, reason in zip(fusion.records, ("`activation`", "`row_counts`", "between", "`out`"), strict=True):
        assert record.served and not record.folded and reason in record.reason, record


def test_an_fp8_product_keeps_its_bits_and_says_that_nothing_was_folded(cpu):
    def function(x, w, b, r):
        return cpu.linear(x, w, b, precision="fp8").relu()

    fusion = cpu.Fusion(then="aot_eager")
    found, wanted = with_gradients(torch.compile(function, backend=fusion)), with_gradients(function)
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    (record,) = fusion.records
    assert record.served and not record.folded and "FP8" in record.reason


STEPS = (
    *(lambda y, b, r: y + b, lambda y, b, r: r + y, lambda y, b, r: y * b, lambda y, b, r: y.mul(-1.5)),
    *(lambda y, b, r: y.relu(), lambda y, b, r: functional.gelu(y), lambda y, b, r: y.clamp(-1, 2)),
    *(lambda y, b, r: y.flatten().view(r.shape), lambda y, b, r: y - r, lambda y, b, r: y / 3),
)


@pytest.mark.parametrize("seed", range(6))
def test_random_steps_keep_their_meaning(cpu, seed):
    dice = random.Random(seed)
    chains = [dice.sample(STEPS, dice.randint(1, 4)) for _ in range(4)]

    def function(x, w, b, r):
        for chain in chains:
            x = x @ (w / 3)
            for step in chain:
                x = step(x, b, r)
        return x

    assert len(records_of(cpu, function, fullgraph=True, dynamic=bool(seed % 2))) == len(chains)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16), nn.Dropout(0.0))

    def forward(self, x):
        return x + self.mlp(x)


def test_autocast_keeps_a_float32_residual(cpu):
    block, x, fusion = Block(), normal(0, 5, 16), cpu.Fusion(then="aot_eager")
    with torch.autocast("cpu", torch.bfloat16):
        found, wanted = torch.compile(block, backend=fusion)(x), block(x)
    assert [record.folded for record in fusion.records] == [("bias", "gelu"), ("bias", ADD)]
    torch.testing.assert_close(found, wanted, rtol=0, atol=2e-2)
    assert not torch.equal(found, found.bfloat16().float())


@pytest.mark.on_device
@pytest.mark.slow
def test_an_mlp_is_two_launches_with_right_gradients_and_rows_that_ignore_the_batch(k, device):
    torch.compiler.reset()
    with torch.random.fork_rng():
        torch.manual_seed(0)
        block = Block().to(device, torch.bfloat16)
    # On a CPU, inductor would spend a minute on the backward pass's C++.
    fusion = k.Fusion(then="inductor" if device.type == "cuda" else "aot_eager")
    compiled, (x, dy) = torch.compile(block, backend=fusion, fullgraph=True), normal(0, 2, 3, 5, 16, device=device)
    x, dy = x.bfloat16().requires_grad_(), dy.bfloat16()
    with k.record_launches() as launches:
        out = compiled(x)
    assert len(products(k, launches)) == len(launches) == 2, fusion
    found = out, *torch.autograd.grad(out, (x, *block.parameters()), dy)

    alone = compiled(row := x[1:2, 2:3].detach().requires_grad_())
    assert torch.equal(alone, out[1:2, 2:3])
    assert torch.equal(torch.autograd.grad(alone, row, dy[1:2, 2:3])[0], found[1][1:2, 2:3])
    if device.type == "cuda":
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            compiled(x), torch.cuda.synchronize()
        assert len([each for each in profile.events() if each.device_type == torch.autograd.DeviceType.CUDA]) == 2

    exact = block.double()(wide := x.detach().double().requires_grad_())
    for got, wanted in zip(
        found, (exact, *torch.autograd.grad(exact, (wide, *block.parameters()), dy.double())), strict=True
    ):
        assert (got - wanted).norm() < 2**-7 * wanted.norm()


@pytest.mark.slow
@torch.no_grad()
def test_inductor_has_nothing_left_to_generate_for_an_mlp(cpu):
    from torch._inductor.utils import run_and_get_code

    block, x = Block(), normal(0, 3, 5, 16)
    compiled = torch.compile(block, backend=cpu.Fusion(), options={"fx_graph_cache": False, "cpp.simdlen": 1})
    out, (code,) = run_and_get_code(compiled, x)
    torch.testing.assert_close(out, block(x))
    assert code.count(".gemm.default(") == 2 and "extern_kernels." not in code and "cpp_fused" not in code


def test_a_bad_setting_is_named(cpu):
    for name, value in (("precision", "fast"), ("then", "eager"), ("then", 3)):
        with pytest.raises(ValueError, match=f"^{name} is"):
            cpu.Fusion(**{name: value})
