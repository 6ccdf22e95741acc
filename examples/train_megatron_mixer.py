"""Trains megatron-core's own MambaMixer on packed sequences, with neither mamba_ssm nor causal_conv1d needed.

The first step's output and gradients must match a plain recurrence in float32, and the loss must then fall.
It needs a GPU, Python 3.12 and `pip install megatron-core==0.21.0 einops`.
Usage: python examples/train_megatron_mixer.py [BUNDLE]
"""

from __future__ import annotations

import argparse
import itertools
import sys
from pathlib import Path
from typing import Any

import kernels
import torch
from torch import Tensor
from torch.nn import functional as F

WIDTH, HEADS, HEADDIM, GROUPS, DSTATE = 256, 8, 64, 2, 128
LENGTHS, STEPS = (70, 3, 55), 10
TOLERANCE = 0.03  # of ‖error‖/‖reference‖, for a layer that rounds to bf16 five times each way


def megatron_mixer() -> tuple[Any, Any]:
    """The mixer on one rank, and what tells it of the packing. megatron imports its kernels as it loads."""
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.ssm.mamba_mixer import MambaMixer, MambaMixerSubmodules
    from megatron.core.transformer import TransformerConfig

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=1, hidden_size=WIDTH, num_attention_heads=1, params_dtype=torch.bfloat16, bf16=True,
        mamba_num_heads=HEADS, mamba_head_dim=HEADDIM, mamba_num_groups=GROUPS, mamba_state_dim=DSTATE,
    )  # fmt: skip
    parts = MambaMixerSubmodules(tensor_parallel.ColumnParallelLinear, tensor_parallel.RowParallelLinear)
    groups = ProcessGroupCollection.use_mpu_process_groups()
    mixer = MambaMixer(config, parts, WIDTH, layer_number=1, pg_collection=groups)
    offsets = torch.tensor([0, *itertools.accumulate(LENGTHS)], dtype=torch.int32, device=mixer.D.device)
    return mixer, PackedSeqParams(qkv_format="thd", cu_seqlens_q=offsets, cu_seqlens_kv=offsets)


def plain_mixer(mixer: Any, tokens: Tensor) -> Tensor:
    """One sequence, (length, width), token by token."""
    inner, both = HEADS * HEADDIM, GROUPS * DSTATE
    z, mixed, dt = F.linear(tokens.float(), mixer.in_proj.weight.float()).split([inner, inner + 2 * both, HEADS], 1)
    windows = F.pad(mixed.T, (mixer.d_conv - 1, 0)).unfold(1, mixer.d_conv, 1)
    mixed = F.silu((windows * mixer.conv1d_weight).sum(2).T + mixer.conv1d_bias)
    x, B, C = mixed.split([inner, both, both], 1)
    x, dt = x.unflatten(1, (HEADS, HEADDIM, 1)), F.softplus(dt + mixer.dt_bias)[..., None, None]
    B, C = (each.unflatten(1, (GROUPS, 1, DSTATE)).repeat_interleave(HEADS // GROUPS, 1) for each in (B, C))
    states = [x.new_zeros(HEADS, HEADDIM, DSTATE)]
    for decay, term in zip((-dt * mixer.A_log.exp()[:, None, None]).exp(), dt * x * B, strict=True):
        states.append(decay * states[-1] + term)
    y = ((torch.stack(states[1:]) * C).sum(3) + mixer.D[:, None] * x[..., 0]).flatten(1) * F.silu(z)
    y = F.rms_norm(y.unflatten(1, (GROUPS, -1)), (inner // GROUPS,), eps=1e-5).flatten(1) * mixer.norm.weight
    return F.linear(y, mixer.out_proj.weight.float())


def train(k: Any) -> bool:
    k.patch_mamba_ssm()
    torch.manual_seed(0)
    mixer, packing = megatron_mixer()
    tokens = torch.randn(sum(LENGTHS), WIDTH, device=mixer.D.device, dtype=torch.bfloat16)
    names, parameters = zip(*mixer.named_parameters(), strict=True)

    def forward() -> Tensor:
        out: Tensor = mixer(tokens[:, None], packed_seq_params=packing)[0]
        return out[:, 0].float()

    def with_gradients(out: Tensor) -> tuple[Tensor, ...]:
        return out.detach(), *torch.autograd.grad(F.mse_loss(out, tokens.float()), parameters)

    with k.record_launches() as launches:
        found = with_gradients(forward())
    print("routes:", *dict.fromkeys(launch.route for launch in launches))
    wanted = with_gradients(torch.cat([plain_mixer(mixer, sequence) for sequence in tokens.split(LENGTHS)]))
    errors = [float((a.float() - b.float()).norm() / b.float().norm()) for a, b in zip(found, wanted, strict=True)]
    print("errors:", ", ".join(f"{name} {error:.4f}" for name, error in zip(("out", *names), errors, strict=True)))

    optimizer, losses = torch.optim.Adam(parameters, 2e-3), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = F.mse_loss(forward(), tokens.float())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"loss: {losses[0]:.3f}, and {losses[-1]:.3f} after {STEPS - 1} steps")
    torch.distributed.destroy_process_group()
    return all(error < TOLERANCE for error in errors) and losses[-1] < losses[0] / 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle", nargs="?", type=Path, default=Path("result"))
    bundle = parser.parse_args().bundle
    if not torch.cuda.is_available():
        sys.exit("megatron-core's mixer needs a GPU")
    if not train(kernels.get_local_kernel(bundle.resolve())):
        sys.exit(f"FAILED: every error must be under {TOLERANCE}, and the loss must halve")


if __name__ == "__main__":
    main()
