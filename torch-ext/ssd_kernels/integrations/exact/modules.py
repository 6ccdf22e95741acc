"""The `forward` of each dense module of an exact model. Each rounds once, where the module's output has its dtype."""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any

import torch

from ...attention.api import attention
from ...conv.api import causal_conv1d_fn
from ...fp8.api import quantized_rmsnorm
from ...gemm import api as gemm
from ...mixer.api import mamba_split_conv1d_scan_combined
from ...norm.api import rmsnorm_fn
from ...residual_norm.api import rms_norm_fn
from ...rowwise.api import gated_activation
from ...runtime.device import has_cpu_path
from ...runtime.torch_compat import has_hooks
from ...scan.api import mamba_chunk_scan_combined
from ...stream.cache import StreamCache
from ..recasting import is_bare, with_globals
from . import fp8
from .batch import KEYWORD, Batch

ACTIVATIONS = {
    **dict.fromkeys(("SiLU", "SiLUActivation"), "silu"),
    **dict.fromkeys(("GELUTanh", "NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation"), "gelu_tanh"),
    **{"GELUActivation": "gelu", "ReLU": "relu", "ReLUSquaredActivation": "relu2", "Sigmoid": "sigmoid"},
}
_CPU_ROWS = 16


def project(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`linear`. A CPU's BLAS chooses its order of sums by the shapes, so there every product has the same rows."""
    if not has_cpu_path(x):
        return gemm.linear(x, weight, bias)
    rows = x.reshape(-1, x.shape[-1])
    tiles = torch.nn.functional.pad(rows, (0, 0, 0, -len(rows) % _CPU_ROWS)).contiguous().split(_CPU_ROWS)
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
    wide = [None if each is None else each.float() for each in (weight, bias)]  # once, and not for every tile
    out = torch.cat([gemm.linear(tile.float(), *wide) for tile in tiles])  # type: ignore[arg-type]
    return out[: len(rows)].view(*x.shape[:-1], len(weight)).to(dtype, copy=True)


def activated(function: torch.nn.Module, gate: torch.Tensor, value: torch.Tensor | None = None) -> torch.Tensor:
    return gated_activation(gate, value, ACTIVATIONS[type(function).__name__])


def linear(self: Any, input: torch.Tensor) -> torch.Tensor:
    return project(input, self.weight, self.bias)


def rms_norm(self: Any, hidden_states: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
    """With `residual`, the norm of the sum, and the sum."""
    if residual is None:
        return rmsnorm_fn(hidden_states, self.weight, None, eps=self.variance_epsilon)
    return rms_norm_fn(hidden_states, self.weight, None, residual, eps=self.variance_epsilon, prenorm=True)


def gated_norm(self: Any, hidden_states: torch.Tensor, gate: torch.Tensor | None = None) -> torch.Tensor:
    return rmsnorm_fn(hidden_states, *_norm_arguments(self, gate))


def _norm_arguments(norm: Any, gate: torch.Tensor | None) -> tuple[Any, ...]:
    return norm.weight, None, gate, norm.variance_epsilon, _group_size(norm), getattr(norm, "norm_before_gate", False)


def _group_size(norm: Any) -> int:
    """transformers 5.17 gives three families one norm over all groups."""
    return getattr(norm, "group_size", None) or len(norm.weight) // getattr(norm, "n_groups", 1)


def mamba2_block(self: Any, hidden_states: Any, *_: Any, **kwargs: Any) -> Any:
    """Unless something watches its output, it leaves its addition to the next block's norm. No bit changes."""
    batch = _batch_of(self, kwargs)
    if isinstance(hidden_states, tuple):
        normed, residual = self.norm(*hidden_states)
    else:
        residual = hidden_states.float() if self.residual_in_fp32 else hidden_states
        normed = self.norm(residual)
    out = self.mixer(normed.to(self.norm.weight.dtype), **{KEYWORD: batch})
    is_last = self.layer_idx == self.config.num_hidden_layers - 1
    defers = batch.defers_residuals and not is_last and out.dtype == self.norm.weight.dtype
    return (out, residual) if defers else residual + out


def may_defer(blocks: Any) -> bool:
    """Whether nothing wraps or watches these Mamba2 blocks, or their norms."""
    is_plain = all(type(block).forward is mamba2_block and "forward" not in vars(block) for block in blocks)
    return is_plain and not any(has_hooks(block) or has_hooks(block.norm) for block in blocks)


def rotary_embedding(self: Any, x: torch.Tensor, position_ids: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """transformers 5.17 finds the angles by a matrix product, which TF32 may round for some shapes only."""
    angles = position_ids[..., None].float() * self.inv_freq.float()
    angles = torch.cat((angles, angles), -1)
    return tuple((wave * self.attention_scaling).to(x.dtype) for wave in (angles.cos(), angles.sin()))


def bamba_mlp(self: Any, x: torch.Tensor) -> Any:
    return self.down_proj(activated(self.act_fn, self.gate_proj(x), self.up_proj(x)))


def falcon_mlp(self: Any, x: torch.Tensor) -> Any:
    hidden = activated(self.act_fn, self.gate_proj(x) * self.gate_multiplier, self.up_proj(x))
    return self.down_proj(hidden) * self.down_multiplier


def granite_mlp(self: Any, hidden_states: torch.Tensor) -> Any:
    return self.output_linear(activated(self.activation, *self.input_linear(hidden_states).chunk(2, -1)))


def nemotron_mlp(self: Any, x: torch.Tensor) -> Any:
    return self.down_proj(activated(self.act_fn, self.up_proj(x)))


def zamba_mlp(self: Any, hidden_state: torch.Tensor, layer_idx: int | None = None) -> Any:
    both = self.gate_up_proj(hidden_state) + self.gate_up_proj_adapter_list[self.layer_dic[layer_idx]](hidden_state)
    return self.down_proj(activated(self.act_fn, *both.chunk(2, -1)))


def mixer(self: Any, hidden_states: torch.Tensor, *_: Any, **kwargs: Any) -> Any:
    batch, norm = _batch_of(self, kwargs), self.norm
    if hasattr(self, "mup_vector"):
        projected = self.in_proj(hidden_states * self.ssm_in_multiplier)
        projected = (projected * self.mup_vector).to(projected.dtype)
    else:
        projected = self.in_proj(hidden_states)
    has_norm = hasattr(norm, "weight")
    is_grouped = has_norm and _group_size(norm) * self.n_groups == self.intermediate_size
    if batch.memory is None and is_grouped and is_bare(norm, type(norm)):
        y = mamba_split_conv1d_scan_combined(
            *(projected, self.conv1d.weight.squeeze(1), self.conv1d.bias, self.dt_bias, _rates(self), self.D),
            self.chunk_size,
            seq_idx=batch.labels,
            dt_limit=tuple(self.time_step_limit),
            activation=self.activation,
            rmsnorm_weight=norm.weight,
            rmsnorm_eps=norm.variance_epsilon,
            headdim=self.head_dim,
            ngroups=self.n_groups,
            norm_before_gate=getattr(norm, "norm_before_gate", False),
        )
        return self.out_proj(y)
    gate, mixed, dt = projected.split([self.intermediate_size, self.conv_dim, self.num_heads], -1)
    y = (_scanned if batch.memory is None else _streamed)(self, batch, mixed, dt).flatten(2)
    if batch.memory is not None and has_norm and fp8.takes_quantized(self.out_proj, y) and is_bare(norm, type(norm)):
        rows = quantized_rmsnorm(y, *_norm_arguments(norm, gate))
        return fp8.linear_of_quantized(self.out_proj, rows, y.dtype).unflatten(0, y.shape[:2])
    return self.out_proj(norm(y, gate) if has_norm else gated_activation(gate, y))


def _rates(mixer: Any) -> torch.Tensor:
    return -mixer.A_log.float().exp()  # type: ignore[no-any-return]


def _scan_arguments(mixer: Any, convolved: torch.Tensor, dt: torch.Tensor, A: torch.Tensor) -> dict[str, Any]:
    states = mixer.n_groups * mixer.ssm_state_size
    x, B, C = convolved.split([mixer.intermediate_size, states, states], -1)
    x, B, C = x.unflatten(2, (mixer.num_heads, -1)), *(each.unflatten(2, (mixer.n_groups, -1)) for each in (B, C))
    options = {"D": mixer.D, "dt_bias": mixer.dt_bias, "dt_softplus": True, "dt_limit": tuple(mixer.time_step_limit)}
    return {"x": x, "dt": dt, "A": A, "B": B, "C": C, **options}


def _scanned(mixer: Any, batch: Batch, mixed: torch.Tensor, dt: torch.Tensor) -> Any:
    taps, bias = mixer.conv1d.weight.squeeze(1), mixer.conv1d.bias
    convolved: Any = causal_conv1d_fn(mixed.mT, taps, bias, batch.labels, activation=mixer.activation)
    arguments = _scan_arguments(mixer, convolved.mT, dt, _rates(mixer))
    return mamba_chunk_scan_combined(**arguments, chunk_size=mixer.chunk_size, seq_idx=batch.labels)


def _streamed(mixer: Any, batch: Batch, mixed: torch.Tensor, dt: torch.Tensor) -> torch.Tensor:
    assert batch.memory is not None
    taps, bias = mixer.conv1d.weight.squeeze(1), mixer.conv1d.bias
    sizes = {"heads": mixer.num_heads, "headdim": mixer.head_dim, "groups": mixer.n_groups}
    make = functools.partial(
        StreamCache, **sizes, dstate=mixer.ssm_state_size, dtype=mixed.dtype, conv_width=taps.shape[1]
    )
    stream, A = batch.memory.stream(next(batch.mixers), make)
    if not batch.is_captured:  # a graph reads what the prefill left, which saves it three launches a layer
        A.copy_(_rates(mixer))
    convolved = stream.conv(mixed, taps, bias, batch.slots, batch.offsets, activation=mixer.activation)
    arguments = _scan_arguments(mixer, convolved, dt, A)
    return stream.scan(**arguments, slots=batch.slots, cu_seqlens=batch.offsets, max_seqlen=batch.length)


def self_attention(stock: Any) -> Any:
    """The family's own projections and rotation, round this attention."""
    functions = SimpleNamespace(get_interface=lambda *_: _attend)
    rebound = with_globals(stock, {"ALL_ATTENTION_FUNCTIONS": functions})

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return rebound(self, *args, **kwargs)

    return forward


def _attend(module: Any, *tensors: Any, scaling: float, dropout: float = 0.0, **kwargs: Any) -> tuple[Any, None]:
    if dropout:
        raise ValueError(f"{type(module).__name__} has an attention_dropout of {dropout}, which cannot be exact")
    # Under autocast, the rotation has widened q and k.
    batch, (q, k, v) = _batch_of(module, kwargs), (each.transpose(1, 2).to(tensors[2].dtype) for each in tensors[:3])
    if batch.memory is None:
        return attention(q, k, v, causal=True, scale=scaling, cu_seqlens=batch.offsets), None
    keys, values = batch.memory.keys_and_values(next(batch.attentions), k)
    keys[batch.owners, batch.positions], values[batch.owners, batch.positions] = k, v
    pages: Any = {"block_table": batch.memory.slots[:, None], "key_ends": batch.key_ends}  # one for each sequence
    return attention(q, keys, values, causal=True, scale=scaling, cu_seqlens=batch.offsets, **pages), None


def _batch_of(module: Any, keywords: dict[str, Any]) -> Batch:
    if KEYWORD not in keywords:
        raise ValueError(f"this {type(module).__name__} belongs to an exact model, and can be called only through that")
    return keywords[KEYWORD]  # type: ignore[no-any-return]
