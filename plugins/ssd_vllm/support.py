"""What the plug-in can serve. All else is refused while vLLM starts."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import vllm
from vllm import envs

from . import Unsupported

RELEASES = ("0.26", "0.36")
WHOLE_MODELS = ("Mamba2ForCausalLM", "GraniteMoeHybridForCausalLM")  # which models.py has
MAX_DSTATE, MAX_CONV_WIDTH, MAX_DRAFTS = 256, 8, 64

_STATE_DTYPES = ("auto", "float32", "bfloat16", "float16")
_OFFLOADERS = ("OffloadingConnector", "SimpleCPUOffloadConnector")  # these move pages as plain bytes


def release() -> str:
    return ".".join(vllm.__version__.split(".")[:2])


def is_exact() -> bool:
    return bool(envs.VLLM_BATCH_INVARIANT)


def has_own_head_dtype(config: Any) -> bool:
    """vLLM then takes the logits from `torch.mm`, past the head's method."""
    model = config.model_config
    return bool(model.runner_type == "generate" and model.head_dtype != model.dtype)


def returns_routing(config: Any) -> bool:
    return bool((config.model_config if release() == "0.26" else config.aux_output_config).enable_return_routed_experts)


def check_release() -> None:
    if release() not in RELEASES:
        raise Unsupported(f"vLLM is {vllm.__version__}, and the plug-in supports only {' and '.join(RELEASES)}")


def check_layer(mixer: Any, config: Any) -> None:
    reasons = [*_of_any_mode(mixer, config), *(_of_exact_mode if is_exact() else _of_plain_mode)(config)]
    if reasons:
        raise Unsupported(f"it cannot serve {mixer.prefix}: {'; '.join(reasons)}")


def _of_any_mode(mixer: Any, config: Any) -> Iterator[str]:
    cache = config.cache_config
    if mixer.ssm_state_size > MAX_DSTATE:
        yield f"its state size is {mixer.ssm_state_size}, above {MAX_DSTATE}"
    if mixer.conv_kernel_size > MAX_CONV_WIDTH:
        yield f"its convolution has width {mixer.conv_kernel_size}, above {MAX_CONV_WIDTH}"
    if mixer.activation not in (None, "silu", "swish"):
        yield f"its activation is {mixer.activation}, not silu"
    if cache.mamba_ssm_cache_dtype not in _STATE_DTYPES:
        yield f"there are no {cache.mamba_ssm_cache_dtype} states, so leave out --mamba-ssm-cache-dtype"
    if getattr(cache, "use_replayssm", False):
        yield "--use-replayssm asks for other kernels, so leave it out"
    for flag, field in (("--mamba-backend", "backend"), ("--mamba-prefill-backend", "prefill_backend")):
        backend = getattr(config.mamba_config, field, None)
        if backend is not None and backend.name != "TRITON":
            yield f"{flag} {backend.name.lower()} asks for other kernels, so leave it out"
    if release() == "0.26" and cache.mamba_cache_mode == "all":
        yield "prefix caching needs --mamba-cache-mode align"


def _of_plain_mode(config: Any) -> Iterator[str]:
    """With drafts, vLLM 0.26 can point a layer to the wrong state.

    It counts accepted drafts only in a hybrid, and reports them only in a step that has drafts again. It also replays a
    decode's CUDA graph, with stale slots, for a prefill of the same shape.
    """
    if release() == "0.26" and config.num_speculative_tokens:
        yield "vLLM 0.26 can lose a request's state among its drafts, so speculation needs VLLM_BATCH_INVARIANT=1"


def _of_exact_mode(config: Any) -> Iterator[str]:
    cache, drafts, transfer = config.cache_config, config.num_speculative_tokens, config.kv_transfer_config
    if config.model_config.dtype not in (torch.bfloat16, torch.float16):
        yield "exact mode needs --dtype bfloat16 or float16"
    if cache.mamba_ssm_cache_dtype not in ("auto", "float32") or config.mamba_config.enable_stochastic_rounding:
        yield "exact mode never rounds a state, so it needs --mamba-ssm-cache-dtype float32 and no stochastic rounding"
    if cache.mamba_cache_dtype not in ("auto", "float32", str(config.model_config.dtype).removeprefix("torch.")):
        yield f"--mamba-cache-dtype {cache.mamba_cache_dtype} would round the convolution's inputs"
    if release() == "0.26" and has_own_head_dtype(config):
        yield "vLLM 0.26 has no batch-invariant product for a head_dtype that is not the model's, so leave it out"
    if drafts > MAX_DRAFTS:
        yield f"exact mode takes at most {MAX_DRAFTS} speculative tokens, not {drafts}"
    if drafts and cache.enable_prefix_caching and release() == "0.26":
        yield "vLLM 0.26 cannot copy an exact page that holds drafts, so leave out prefix caching or speculation"
    if transfer is not None and transfer.kv_connector not in (None, *_OFFLOADERS):
        yield f"{transfer.kv_connector} may take a page apart, and exact mode has pages of its own layout"
