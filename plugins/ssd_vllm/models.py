"""Whole models in exact mode, with the arithmetic of `switch(model, exact=True)` in transformers.

vLLM's own batch-invariant projections and norms would keep a request's bits too, but they would not be a trainer's.
"""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.model_executor.models import granitemoehybrid, mamba2
from vllm.utils.torch_utils import direct_register_custom_op

from . import Unsupported, experts, fp8, source, support
from .exact import ExactMixer

logger = init_logger("vllm.ssd_kernels")
k = source.load()


class Mamba2ForCausalLM(mamba2.Mamba2ForCausalLM):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        if vllm_config.quant_config is not None:
            fp8.take_over(vllm_config)
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        _take_over(self, vllm_config)


class GraniteMoeHybridForCausalLM(granitemoehybrid.GraniteMoeHybridForCausalLM):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        if vllm_config.quant_config is not None:
            fp8.take_over(vllm_config)
        has_own_experts, stock = _has_own_experts(vllm_config), granitemoehybrid.GraniteMoeMoE
        granitemoehybrid.GraniteMoeMoE = experts.Experts if has_own_experts else stock  # which has no plug-in point
        try:
            super().__init__(vllm_config=vllm_config, prefix=prefix)
        finally:
            granitemoehybrid.GraniteMoeMoE = stock
        self.has_own_experts = has_own_experts
        _take_over(self, vllm_config)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> Any:
        return super().load_weights(experts.renamed(weights) if self.has_own_experts else weights)


def _has_own_attention(config: Any) -> bool:
    return config.attention_config.backend is not None and config.attention_config.backend.name == "CUSTOM"


def _has_own_experts(config: Any) -> bool:
    """vLLM's are kept where nothing needs ours, and where they must span ranks, take adapters or report routing."""
    if not getattr(config.model_config.hf_config, "num_local_experts", 0):
        return False
    is_alone = config.parallel_config.world_size_across_dp == 1
    can_serve = is_alone and config.lora_config is None and not support.returns_routing(config)
    if config.quant_config is not None and not can_serve:
        raise Unsupported("exact mode serves FP8 experts only on one rank, without LoRA or returned routing")
    return can_serve and (config.quant_config is not None or _has_own_attention(config))


def _project(_: Any, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
    return k.linear(x, layer.weight, bias)


class _Linear(UnquantizedLinearMethod):
    apply = _project


class _Head(UnquantizedEmbeddingMethod):
    apply = _project


class _Norm(RMSNorm):
    def forward(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
        if residual is None:
            return k.rmsnorm_fn(x, self.weight, None, eps=self.variance_epsilon)
        residual = residual.float() if self.residual_in_fp32 else residual
        return k.rms_norm_fn(x, self.weight, None, residual, eps=self.variance_epsilon, prenorm=True)


class _Activation(SiluAndMul):
    def forward(self, x: torch.Tensor) -> Any:
        return k.gated_activation(*x.chunk(2, -1))


def _scaled_sum(residual: torch.Tensor, update: torch.Tensor, factor: float) -> torch.Tensor:
    """As an operator, since Inductor's own kernel has other bits, even when it is told to emulate casts."""
    return residual + update * factor


direct_register_custom_op("ssd_scaled_sum", _scaled_sum, fake_impl=_scaled_sum)


def _granite_layer(self: Any, positions: torch.Tensor, hidden_states: torch.Tensor, residual: Any) -> Any:
    normed = self.input_layernorm(hidden_states)
    mixed = self.mamba(normed) if isinstance(self, _MambaLayer) else self.self_attn(positions, normed)
    middle = torch.ops.vllm.ssd_scaled_sum(hidden_states, mixed, self.residual_multiplier)
    update = self.post_attention_layernorm(middle)
    if self.block_sparse_moe is not None:
        routed = self.block_sparse_moe(update.clone())  # which it may overwrite
        update = routed if self.shared_mlp is None else routed + self.shared_mlp(update)
    elif self.shared_mlp is not None:
        update = self.shared_mlp(update)
    return torch.ops.vllm.ssd_scaled_sum(middle, update, self.residual_multiplier), middle


class _MambaLayer(granitemoehybrid.GraniteMoeHybridMambaDecoderLayer):
    forward = _granite_layer


class _AttentionLayer(granitemoehybrid.GraniteMoeHybridAttentionDecoderLayer):
    forward = _granite_layer


_REPLACEMENTS = {
    granitemoehybrid.GraniteMoeHybridMambaDecoderLayer: _MambaLayer,
    granitemoehybrid.GraniteMoeHybridAttentionDecoderLayer: _AttentionLayer,
    RMSNorm: _Norm,
    SiluAndMul: _Activation,
    UnquantizedLinearMethod: _Linear,
    UnquantizedEmbeddingMethod: _Head,
}


def _ordinary(weight: Any) -> Any:
    """The bundle plans a product anew in each call with a subclass, such as vLLM's weights. Its loaders need one."""
    kind, load, traits = type(weight), weight.weight_loader, vars(weight).copy()

    def weight_loader(param: Any, loaded_weight: torch.Tensor, *arguments: Any, **options: Any) -> None:
        lent = param.data.as_subclass(kind)
        vars(lent).update(traits)
        load(lent, loaded_weight, *arguments, **options)

    made: Any = torch.nn.Parameter(weight.data, requires_grad=False)
    made.weight_loader = weight_loader
    return made


def _take_over(model: torch.nn.Module, config: Any) -> None:
    hf = config.model_config.hf_config
    module: Any
    for module in model.modules():
        for part in (module, getattr(module, "quant_method", None)):
            if type(part) in _REPLACEMENTS:
                part.__class__ = _REPLACEMENTS[type(part)]
        if isinstance(getattr(module, "quant_method", None), _Linear) and module.weight.dim() == 2:
            module.weight = _ordinary(module.weight)
        elif isinstance(module, _Norm):
            module.residual_in_fp32 = getattr(hf, "residual_in_fp32", False)
        elif isinstance(module, ExactMixer):
            module.dt_limit = tuple(getattr(hf, "time_step_limit", None) or module.dt_limit)
    _take_over_logprobs()
    if reasons := [reason for reason, holds in _differences(config).items() if holds]:
        logger.warning("Log-probabilities ignore the batch, but differ from transformers': %s", "; ".join(reasons))


def _differences(config: Any) -> dict[str, Any]:
    hf, is_processed = config.model_config.hf_config, config.model_config.logprobs_mode == "processed_logprobs"
    return {
        "attention needs --attention-backend CUSTOM": hf.model_type != "mamba2" and not _has_own_attention(config),
        "the experts are vLLM's": getattr(hf, "num_local_experts", 0) and not _has_own_experts(config),
        "the rotary embedding is vLLM's": getattr(hf, "position_embedding_type", None) == "rope",
        "the adapters are vLLM's": config.lora_config is not None,
        "head_dtype makes the head vLLM's": support.has_own_head_dtype(config),
        "processed log-probabilities are vLLM's": is_processed and support.release() == "0.26",
        "the model is cut across ranks": config.parallel_config.world_size > 1,
    }


def _token_logprobs(logits: torch.Tensor, tokens: torch.Tensor) -> Any:
    return k.log_softmax(logits, dtype=torch.float32).gather(1, tokens.long())


def _take_over_logprobs() -> None:
    """The samplers have no plug-in point."""
    for name in ("logprob", "prompt_logprob"):
        module: Any = importlib.import_module(f"vllm.v1.worker.gpu.sample.{name}")
        module.compute_token_logprobs = _token_logprobs
    if support.release() == "0.26":  # its default runner has a sampler of its own
        sampler = importlib.import_module("vllm.v1.sample.sampler").Sampler
        sampler.compute_logprobs = staticmethod(lambda logits: k.log_softmax(logits, dtype=torch.float32))
