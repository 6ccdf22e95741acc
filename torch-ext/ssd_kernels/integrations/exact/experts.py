"""The `forward` of an exact model's routers and experts. On a GPU none waits, so a CUDA graph follows new choices."""

from __future__ import annotations

import inspect
import math
from typing import Any

import torch

from ...gemm.api import grouped_gemm
from ...rowwise.api import combine_experts, gated_activation, row_sum, softmax
from ...runtime.device import has_cpu_path
from . import fp8
from .modules import activated, project


def _best(scores: torch.Tensor, count: int) -> torch.Tensor:
    """A tie goes to the lower index. `topk` leaves that to a kernel that it chooses by the number of rows."""
    return scores.detach().sort(dim=-1, descending=True, stable=True).indices[..., :count]


def granite_router(stock: Any) -> Any:
    def choose(self: Any, hidden_states: torch.Tensor) -> tuple[torch.Tensor, ...]:
        logits = project(hidden_states, self.weight).float()
        chosen = _best(logits, self.top_k)
        return logits, softmax(logits.gather(1, chosen), dtype=hidden_states.dtype), chosen

    def forward(self: Any, hidden_states: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return choose(self, hidden_states)[::step]

    # transformers 5.17 returns the three in reverse. A probe tells, since no signature does.
    probe = type("Router", (), {"top_k": 1, "weight": torch.zeros((1, 1), device="cpu")})
    step = 1 if inspect.unwrap(stock)(probe, probe.weight)[0].is_floating_point() else -1  # type: ignore[attr-defined]
    return forward


def nemotron_router(self: Any, hidden_states: torch.Tensor) -> tuple[torch.Tensor, ...]:
    logits = project(hidden_states.reshape(-1, self.hidden_dim).float(), self.weight.float())
    scores = gated_activation(logits.float(), activation="sigmoid")
    biased = (scores.detach() + self.e_score_correction_bias).unflatten(1, (self.num_group, -1))
    if self.topk_group < self.num_group:
        merits = biased.topk(2).values.sum(-1)  # of two terms, so the order does not matter
        is_out = torch.ones_like(merits, dtype=torch.bool).scatter_(1, _best(merits, self.topk_group), False)
        biased = biased.masked_fill(is_out[..., None], -math.inf)
    chosen = _best(biased.flatten(1), self.top_k)
    weights = scores.gather(1, chosen)
    if self.norm_topk_prob:
        weights = weights / (row_sum(weights)[:, None] + 1e-20)
    return logits, weights * self.routed_scaling_factor, chosen


def experts(self: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
    return _routed(self, hidden_states, top_k_index, top_k_weights, _by_expert)


def fp8_experts(self: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
    return _routed(self, hidden_states, top_k_index, top_k_weights, fp8.by_expert)


def _routed(self: Any, hidden_states: torch.Tensor, top_k_index: Any, top_k_weights: Any, by_expert: Any) -> Any:
    choices, order = top_k_index.flatten().sort(stable=True)
    counts = torch.searchsorted(choices, torch.arange(self.num_experts + 1, device=choices.device)).diff()
    rows = (
        torch.empty_like(order)
        .scatter_(0, order, torch.arange(len(order), device=order.device))
        .view(top_k_index.shape)
    )
    x = _Dispatch.apply(hidden_states, order // rows.shape[1], rows)
    if hasattr(self, "gate_up_proj"):
        hidden = activated(self.act_fn, *by_expert(self, "gate_up_proj", x, counts).chunk(2, -1))
    else:
        hidden = activated(self.act_fn, by_expert(self, "up_proj", x, counts))
    return combine_experts(by_expert(self, "down_proj", hidden, counts), rows, top_k_weights)


def _by_expert(self: Any, name: str, x: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    weights = getattr(self, name)
    if not has_cpu_path(x):
        return grouped_gemm(x, weights, counts, op="nt")
    return torch.cat([project(rows, weight) for rows, weight in zip(x.split(counts.tolist()), weights) if len(rows)])


class _Dispatch(torch.autograd.Function):
    """A copy of a token for each of its experts. torch would add the copies' gradients with atomics."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, tokens: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(rows)
        return x.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return combine_experts(gradient, *ctx.saved_tensors), None, None
