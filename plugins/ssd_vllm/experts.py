"""A Granite model's experts on one rank, with the arithmetic of an exact model in transformers."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from vllm.utils.torch_utils import direct_register_custom_op

from . import Unsupported, fp8, source

k = source.load()
_STORED_NAMES = {
    "block_sparse_moe.input_linear.weight": "block_sparse_moe.experts.gate_up_proj",
    "block_sparse_moe.output_linear.weight": "block_sparse_moe.experts.down_proj",
    "block_sparse_moe.router.layer.weight": "block_sparse_moe.router.weight",
}


class Experts(torch.nn.Module):
    """It takes the place of `GraniteMoeMoE`. Its parameters have the names of transformers'."""

    def __init__(
        self, num_experts: int, top_k: int, hidden_size: int, intermediate_size: int, quant_config: Any, prefix: str
    ) -> None:
        super().__init__()
        self.top_k, self.router, self.experts = top_k, torch.nn.Module(), torch.nn.Module()
        self.router.weight = fp8.parameter(f"{prefix}.router", torch.empty(num_experts, hidden_size))
        for name, stored, shape in (
            ("gate_up_proj", "input_linear", (num_experts, 2 * intermediate_size, hidden_size)),
            ("down_proj", "output_linear", (num_experts, hidden_size, intermediate_size)),
        ):
            path = f"{prefix}.experts.{name}"
            if fp8.is_quantized(quant_config, path, f"{prefix}.{stored}"):
                weight, scales = fp8.parameters(path, shape)
                self.experts.quant_method = fp8.Scaled(f"{prefix}.experts")
            else:
                weight, scales = fp8.parameter(path, torch.empty(shape)), None
            self.experts.register_parameter(name, weight)
            self.experts.register_parameter(f"{name}_scale_inv", scales)

    def forward(self, x: torch.Tensor) -> Any:
        own = self.experts
        weights = own.gate_up_proj, own.gate_up_proj_scale_inv, own.down_proj, own.down_proj_scale_inv
        return torch.ops.vllm.ssd_experts(x, self.router.weight, *weights, self.top_k)


def renamed(weights: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in weights:
        if re.search(r"\.experts\.\d", name):
            raise Unsupported(f"exact mode takes a layer's experts as one stack, but the checkpoint has {name}")
        for stored, own in _STORED_NAMES.items():
            name = name.replace(stored, own)
        yield name, tensor


def _by_expert(x: torch.Tensor, weights: torch.Tensor, scales: torch.Tensor | None, counts: torch.Tensor) -> Any:
    if scales is None:
        return k.grouped_gemm(x, weights, counts, op="nt")
    values, own_scales = k.quantize(x)
    return k.grouped_scaled_gemm(values, weights, own_scales, scales, counts, out_dtype=x.dtype)


def _routed(
    x: torch.Tensor, router: torch.Tensor, up: torch.Tensor, up_scales: torch.Tensor | None, down: torch.Tensor,
    down_scales: torch.Tensor | None, top_k: int,
) -> torch.Tensor:  # fmt: skip
    """A tie goes to the lower expert. `topk` leaves that to a kernel that it chooses by the number of rows."""
    logits, chosen = k.linear(x, router).float().sort(dim=1, descending=True, stable=True)
    choices, order = chosen[:, :top_k].flatten().sort(stable=True)
    counts = torch.searchsorted(choices, torch.arange(len(router) + 1, device=x.device)).diff()
    rows = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device)).view(-1, top_k)
    hidden = k.gated_activation(*_by_expert(x.index_select(0, order // top_k), up, up_scales, counts).chunk(2, -1))
    shares = k.softmax(logits[:, :top_k], dtype=x.dtype)
    out: torch.Tensor = k.combine_experts(_by_expert(hidden, down, down_scales, counts), rows, shares)
    return out


direct_register_custom_op("ssd_experts", _routed, fake_impl=lambda x, *_: x.new_empty(x.shape))
