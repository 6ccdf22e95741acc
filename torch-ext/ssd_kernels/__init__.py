"""Mamba-2 (SSD) kernels for CUDA and ROCm, with reproducible bits."""

from . import layers
from .attention.api import attention
from .conv.api import causal_conv1d_fn, causal_conv1d_update
from .conv.varlen_states import causal_conv1d_varlen_states
from .conv2d.api import conv2d
from .distributed import context_parallel_scan
from .explanation import explain
from .fp8.api import grouped_scaled_gemm, quantize, quantized_rmsnorm, scaled_gemm
from .gemm.api import batched_gemm, gemm, grouped_gemm, linear
from .gemm.torch_override import override_torch
from .inspection import force_route, inspect_route, override_route, routes
from .integrations.fusion.backend import Fusion
from .integrations.mamba_ssm import patch_mamba_ssm, unpatch_mamba_ssm
from .integrations.transformers import switch, switch_back
from .mixer.api import mamba_split_conv1d_scan_combined
from .norm.api import layernorm_fn, rmsnorm_fn
from .norm.modules import LayerNorm, RMSNorm
from .norm.sharded import sharded_rmsnorm_fn
from .paged.api import paged_conv, paged_decode, paged_prefill
from .residual_norm.api import layer_norm_fn, layer_norm_linear_fn, rms_norm_fn
from .residual_norm.modules import ResidualRMSNorm
from .rowwise.api import combine_experts, gated_activation, log_softmax, row_mean, row_sum, softmax, token_logprobs
from .runtime.launcher import record_launches
from .scan.api import mamba_chunk_scan_combined
from .state_update.api import selective_state_update
from .stream.cache import StreamCache
from .stream.paged import PagedStreamCache

__all__ = [
    "Fusion",
    "LayerNorm",
    "PagedStreamCache",
    "RMSNorm",
    "ResidualRMSNorm",
    "StreamCache",
    "attention",
    "batched_gemm",
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "causal_conv1d_varlen_states",
    "combine_experts",
    "context_parallel_scan",
    "conv2d",
    "explain",
    "force_route",
    "gated_activation",
    "gemm",
    "grouped_gemm",
    "grouped_scaled_gemm",
    "inspect_route",
    "layer_norm_fn",
    "layer_norm_linear_fn",
    "layernorm_fn",
    "layers",
    "linear",
    "log_softmax",
    "mamba_chunk_scan_combined",
    "mamba_split_conv1d_scan_combined",
    "override_route",
    "override_torch",
    "paged_conv",
    "paged_decode",
    "paged_prefill",
    "patch_mamba_ssm",
    "quantize",
    "quantized_rmsnorm",
    "record_launches",
    "rms_norm_fn",
    "rmsnorm_fn",
    "routes",
    "row_mean",
    "row_sum",
    "scaled_gemm",
    "selective_state_update",
    "sharded_rmsnorm_fn",
    "softmax",
    "switch",
    "switch_back",
    "token_logprobs",
    "unpatch_mamba_ssm",
]
