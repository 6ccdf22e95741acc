"""What each rank runs in test_distributed.py. Every rank draws the whole input, and takes its own piece."""

import copy
import functools
from itertools import accumulate

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from tests.support.gemm_cases import assert_same_bits, normal
from tests.support.scan_cases import assert_near, inputs

REPLICATED = ("A", "D", "dt_bias", "initial_states")


@functools.cache
def group_of(members, backend="gloo"):
    """Every process must ask for it, members or not. None is the whole world."""
    return None if members is None else dist.new_group(list(members), backend=backend)


def piece_of(given, lengths, rank):
    end = list(accumulate(lengths))[rank]
    return {name: each if name in REPLICATED else each[:, end - lengths[rank] : end] for name, each in given.items()}


def with_gradients(scan, given, d_out, d_final, **options):
    """The results and the gradients, by name. There is a final state if `d_final` is given."""
    given = {name: each.detach().requires_grad_(each.is_floating_point()) for name, each in given.items()}
    leaves = {name: each for name, each in given.items() if each.requires_grad}
    results = scan(**given, chunk_size=64, return_final_states=d_final is not None, **options)
    results = (results,) if d_final is None else results
    gradients = torch.autograd.grad(results, list(leaves.values()), (d_out, d_final)[: len(results)])
    return dict(zip(("out", "final"), results, strict=False)) | dict(zip(leaves, gradients, strict=True))


def bound(x, name):
    """Both sides round. On a GPU, float32 gradients are good to 1e-4, and sums over all tokens cancel."""
    if x.dtype is torch.float32:
        return 1e-4 if x.is_cuda else 2e-5
    return 5e-2 if name in ("A", "D", "dt_bias") else 2e-2


def matches_one_process(
    k,
    device,
    lengths,
    *,
    members=None,
    backend="gloo",
    without=(),
    labels=None,
    final=True,
    steep=1.0,
    sizes=(),
    **more,
):
    group = group_of(members, backend)
    if members is not None and dist.get_rank() not in members:
        return
    rank, given = dist.get_rank(group), inputs(device, length=sum(lengths), **dict(sizes))
    # Slow enough that every piece hears of all before it.
    given["A"] *= 0.1 * steep
    given = {name: each for name, each in given.items() if name not in without}
    if "softplus" in without:
        given["dt"] = 0.1 * given["dt"].abs()
    if labels:
        given["seq_idx"] = torch.tensor(labels, device=device)
    x, options = given["x"], {"dt_softplus": "softplus" not in without, "dt_limit": more.pop("dt_limit", (0.0, 1e9))}
    d_out = normal(1, *x.shape).to(x)
    d_finals = normal(2, len(lengths), len(x), *x.shape[2:], given["B"].shape[3], device=device)
    whole = with_gradients(k.mamba_chunk_scan_combined, given, d_out, d_finals.sum(0) if final else None, **options)

    own = piece_of(given | {"d_out": d_out}, lengths, rank)
    arguments = own.pop("d_out"), d_finals[rank] if final else None
    found = with_gradients(k.context_parallel_scan, own, *arguments, **options, **more, group=group)
    assert found.keys() == whole.keys()
    expected = piece_of({name: each for name, each in whole.items() if name != "final"}, lengths, rank)
    for name, tensor in found.items():
        wanted = expected.get(name, whole[name])
        assert (tensor.shape, tensor.dtype) == (wanted.shape, wanted.dtype) and tensor.isfinite().all(), name
        if name in REPLICATED:
            dist.all_reduce(tensor := tensor.float().clone(), group=group)
        # Under steep decay some gradients vanish, and only the rounding of their terms is left.
        scale = max(whole[name].double().norm(), float(steep > 1))
        error = (tensor.double() - wanted).norm()
        assert error <= bound(x, name) * scale, f"{name} is off by {error / scale}"


def keeps_its_bits(k, device, lengths, **sizes):
    """The first piece ends on a block. Returns the final state's bits."""
    rank, given = dist.get_rank(), inputs(device, length=sum(lengths), **sizes)
    own, upstream = piece_of(given, lengths, rank), given["initial_states"]
    first, again = (with_gradients(k.context_parallel_scan, own, own["x"], upstream, dt_softplus=True) for _ in "12")
    for name, tensor in first.items():
        assert_same_bits(again[name], tensor)
    if rank < 2:
        whole = k.mamba_chunk_scan_combined(**given, chunk_size=64, dt_softplus=True)
        assert_same_bits(first["out"], piece_of({"out": whole}, lengths, rank)["out"])
    return first["final"].view(torch.int32).tolist()


def isolates_sequences(k, device):
    """The middle sequence covers the second piece and reaches into both others."""
    rank, given = dist.get_rank(), inputs(device, length=15)
    labels = torch.tensor([[0] * 3 + [1] * 9 + [2] * 3] * 2, device=device)
    given["seq_idx"], others = labels, piece_of({"others": labels != 1}, [5] * 3, rank)["others"]
    whole = piece_of({"out": k.mamba_chunk_scan_combined(**given, chunk_size=64, dt_softplus=True)}, [5] * 3, rank)

    def run():
        own = piece_of(given, [5] * 3, rank)
        return with_gradients(k.context_parallel_scan, own, own["z"], given["initial_states"], dt_softplus=True)

    clean = run()
    for name in ("x", "dt", "z"):
        given[name][labels == 1] = torch.nan
    spoiled = run()
    assert spoiled["out"][~others].isnan().all()
    assert_same_bits(spoiled["out"][others], whole["out"][others])
    for name in ("x", "dt", "B", "C", "z"):
        assert_same_bits(spoiled[name][others], clean[name][others])
    for name in ("final", "initial_states"):
        assert_same_bits(spoiled[name], clean[name])


def exchanged_bytes(k, device, length):
    """Of each collective of a forward and a backward pass."""
    own, sizes, gather = inputs(device, length=length), [], dist.all_gather

    def counted(outputs, message, group):
        sizes.append(message.nbytes)
        return gather(outputs, message, group)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_gather", counted)
        with_gradients(k.context_parallel_scan, own, own["x"], None, dt_softplus=True, check_ranks=False)
    return sizes


def works_inside(k, device, wrapper):
    def layer(x, rest):
        return k.context_parallel_scan(x.sin(), **rest, chunk_size=64, dt_softplus=True).cos()

    def mixed(x, rest):
        with torch.autocast(device, torch.bfloat16):
            return layer(x, rest | {"B": rest["B"].float()})

    own = piece_of(inputs(device, length=9, dtype=torch.bfloat16), [2, 3, 4], dist.get_rank())
    x, wrapped = own.pop("x").requires_grad_(), mixed
    if wrapper == "checkpoint":
        wrapped = functools.partial(checkpoint, layer, use_reentrant=False)
    elif wrapper == "compile":
        wrapped = torch.compile(layer, backend="aot_eager")
    found, expected = (torch.autograd.grad(function(x, own).sum(), x)[0] for function in (wrapped, layer))
    assert_same_bits(found, expected)


def explains_alone(k, device):
    own = inputs(device)
    own["x"].requires_grad_()
    if dist.get_rank() == 1:
        return [choice.slot for choice in k.explain(k.context_parallel_scan, **own, chunk_size=64)]
    return None


MISTAKES = {
    "B has 3 groups": lambda own: {name: own[name].expand(-1, -1, 3, -1) for name in "BC"},
    "x is a list": lambda own: {"x": []},
    "pass this rank's piece of seq_idx": lambda own: {"cu_seqlens": torch.tensor([0, 8])},
    "dt_limit is '(é)+": lambda own: {"dt_limit": "é" * 999},
    r"dstate\) is \(2, 2, 4, 4\) on rank 0 and \(2, 2, 4, 2\)": lambda own: inputs(own["x"].device, dstate=2),
    "initial_states is given on rank 0 and absent": lambda own: {"initial_states": None},
    "return_final_states is False on rank 0 and True": lambda own: {"return_final_states": True},
    "requires a gradient is False on rank 0 and True": lambda own: {"A": own["A"].clone().requires_grad_()},
}


def refuses_together(k, device):
    """The last rank errs. The group stays usable."""
    own, errs = inputs(device), dist.get_rank() == dist.get_world_size() - 1
    for message, mistake in MISTAKES.items():
        with k.record_launches() as launches, pytest.raises((ValueError, TypeError), match=message) as raised:
            k.context_parallel_scan(**own | (mistake(own) if errs else {}), chunk_size=64)
        assert not launches and (errs or f"rank {dist.get_world_size() - 1}" in str(raised.value))
    group = group_of((0,))
    if dist.get_rank():
        with pytest.raises(ValueError, match="group does not include this process"):
            k.context_parallel_scan(**own, chunk_size=64, group=group)
    with pytest.raises(TypeError, match="group is a list"):
        k.context_parallel_scan(**own, chunk_size=64, group=[0, 1])


def nccl_needs_no_host(k, device):
    """Without `check_ranks` the host never waits. NCCL alone cannot carry CPU tensors, which are refused."""
    group, own = group_of((0,), "nccl"), inputs(device)
    if dist.get_rank() == 0:
        with pytest.raises(ValueError, match="x is on cpu"):
            k.context_parallel_scan(**inputs("cpu"), chunk_size=64, group=group)
        own["seq_idx"] = torch.zeros(2, 8, dtype=torch.int32, device=device)
        torch.cuda.set_sync_debug_mode("error")
        try:
            with_gradients(
                k.context_parallel_scan, own, own["x"], own["initial_states"], group=group, check_ranks=False
            )
        finally:
            torch.cuda.set_sync_debug_mode("default")


class Block(torch.nn.Module):
    """A Mamba-2 layer of 2 heads of 8 channels and 8 states, fused or from its parts."""

    def __init__(self, k, fused):
        super().__init__()
        self.k, self.fused, self.norm = lambda: k, fused, k.RMSNorm(16, norm_before_gate=False)
        shapes = {"into": (50, 8), "taps": (32, 4), "offsets": (32,), "dt_bias": (2,), "A_log": (2,), "D": (2,)}
        for seed, (name, shape) in enumerate({**shapes, "onto": (8, 16)}.items()):
            self.register_parameter(name, torch.nn.Parameter(0.3 * normal(seed, *shape)))

    def forward(self, u):
        k, A = self.k(), -self.A_log.exp()
        projected = k.linear(u, self.into)
        if self.fused:
            more = {"rmsnorm_weight": self.norm.weight, "outproj_weight": self.onto, "headdim": 8}
            parameters = self.taps, self.offsets, self.dt_bias, A, self.D
            return k.mamba_split_conv1d_scan_combined(projected, *parameters, 64, **more)
        z, mixed, dt = projected.split([16, 32, 2], -1)
        x, B, C = k.causal_conv1d_fn(mixed.mT, self.taps, self.offsets, activation="silu").mT.split([16, 8, 8], -1)
        scanned = x.unflatten(-1, (2, 8)), dt, A, B[:, :, None], C[:, :, None]
        y = k.mamba_chunk_scan_combined(*scanned, 64, D=self.D, dt_bias=self.dt_bias, dt_softplus=True)
        return k.linear(self.norm(y.flatten(2), z), self.onto)


def trains_like_one_process(k, device, wrapper, members=None, backend="gloo"):
    """Two steps, so that the second meets the weights that the wrapper has moved and updated."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    group = group_of(members, backend) or dist.group.WORLD
    if members is not None and dist.get_rank() not in members:
        return
    alone = torch.nn.Sequential(Block(k, fused=False), Block(k, fused=True)).to(device)
    shared, batch = copy.deepcopy(alone), normal(9, dist.get_world_size(group), 2, 70, 8, device=device)
    if wrapper == "ddp":
        shared = torch.nn.parallel.DistributedDataParallel(shared, process_group=group)
    else:
        mesh = DeviceMesh.from_group(group, device)
        for module in (*shared, shared):
            fully_shard(module, mesh=mesh)
    for _ in range(2):
        for model, rows in ((alone, batch.flatten(0, 1)), (shared, batch[dist.get_rank(group)])):
            model.zero_grad()
            model(rows).square().mean().backward()
        for ours, theirs in zip(shared.parameters(), alone.parameters(), strict=True):
            assert_near(ours.grad.full_tensor() if wrapper == "fsdp" else ours.grad, theirs.grad.double(), 1e-4)
            with torch.no_grad():
                ours -= 0.1 * ours.grad
                theirs -= 0.1 * theirs.grad


def sharded_norm(k, device):
    generator = torch.Generator().manual_seed(0)
    x, z, weight = (torch.randn(shape, generator=generator) for shape in ((2, 5, 72), (2, 5, 72), 72))
    whole = k.rmsnorm_fn(x, weight, None, z, norm_before_gate=False)
    x, z, weight, whole = (each.chunk(dist.get_world_size(), -1)[dist.get_rank()] for each in (x, z, weight, whole))
    out = k.sharded_rmsnorm_fn(x, weight, z)
    torch.testing.assert_close(out, whole)
    assert torch.equal(k.sharded_rmsnorm_fn(x[1, 3], weight, z[1, 3]), out[1, 3])
