"""Block-scaled FP8 checkpoints in exact mode, with the arithmetic of `switch(model, precision="fp8")`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.quantization.fp8 import Fp8Config

from . import Unsupported, source

BLOCK, E4M3 = 128, torch.float8_e4m3fn
k = source.load()


def take_over(config: Any) -> None:
    """Before a quantized model is built, since vLLM's own methods may repack or requantize the weights."""
    if reasons := list(_objections(config)):
        raise Unsupported(f"exact mode cannot serve this quantized model: {'; '.join(reasons)}")
    config.quant_config.__class__ = _Config


def _objections(config: Any) -> Iterator[str]:
    given = config.quant_config
    if type(given) not in (Fp8Config, _Config) or not given.is_checkpoint_fp8_serialized:
        yield f"its method is {given.get_name()}, but it must be a checkpoint that is stored with quant_method fp8"
        return
    if list(given.weight_block_size or ()) != [BLOCK, BLOCK]:
        yield f"its weight_block_size is {given.weight_block_size}, not [{BLOCK}, {BLOCK}]"
    if given.store_dtype not in (None, "fp8"):
        yield f"its experts are stored in {given.store_dtype}"
    if config.parallel_config.tensor_parallel_size > 1:
        yield "tensor parallelism would cut its blocks"


def is_quantized(config: Any, *names: str) -> bool:
    """Whether the checkpoint's list of exceptions has none of these modules, nor one that holds them."""
    return config is not None and not any(
        f".{kept}." in f".{name}." for name in names for kept in config.ignored_layers
    )


class _Config(Fp8Config):
    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if not isinstance(layer, LinearBase):
            return super().get_quant_method(layer, prefix)
        stored = prefix.replace(".mixer.", ".mamba."), prefix.replace("qkv_proj", "q_proj")  # as Granite names them
        return _Linear(prefix) if is_quantized(self, prefix, *stored) else UnquantizedLinearMethod()


class Scaled(QuantizeMethodBase):
    """Refuses a module whose scales did not come. vLLM does not ask a quantized checkpoint for every parameter."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix

    def create_weights(self, *_: Any, **__: Any) -> None:
        raise NotImplementedError

    def apply(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError

    def process_weights_after_loading(self, layer: Any) -> None:
        for name, scales in layer.named_parameters(recurse=False):
            if name.endswith("_scale_inv") and scales.isnan().any():
                raise Unsupported(f"the checkpoint has no {name} for {self.prefix}, or a NaN in it")


class _Linear(Scaled, LinearMethodBase):
    def create_weights(
        self, layer: Any, input_size_per_partition: int, output_partition_sizes: list[int], *_: Any, **__: Any
    ) -> None:
        shape, parts = (sum(output_partition_sizes), input_size_per_partition), output_partition_sizes
        if self.prefix.endswith("qkv_proj") and any(rows % BLOCK for rows in parts[:-1]):
            raise Unsupported(f"{self.prefix} joins FP8 weights of {parts} rows, which are not whole blocks of {BLOCK}")
        layer.weight, layer.weight_scale_inv = parameters(self.prefix, shape, parts)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
        return k.linear(x, layer.weight, bias, precision="fp8", weight_scale=layer.weight_scale_inv)


def parameters(name: str, shape: tuple[int, ...], parts: list[int] | None = None) -> tuple[Any, Any]:
    """A weight and its scales. `parts` are the rows of q, k and v."""
    edges, blocks = [0, *itertools.accumulate(parts or ())], [-(-size // BLOCK) for size in shape[-2:]]
    weight = parameter(name, torch.empty(shape, dtype=E4M3), edges)
    scales = torch.full((*shape[:-2], *blocks), torch.nan, dtype=torch.float32)
    return weight, parameter(f"the scale of {name}", scales, [-(-edge // BLOCK) for edge in edges])


def parameter(name: str, empty: torch.Tensor, edges: list[int] | None = None) -> Any:
    made: Any = torch.nn.Parameter(empty, requires_grad=False)
    made.weight_loader = functools.partial(_load, name, edges or [])
    return made


def _load(name: str, edges: list[int], param: Any, loaded_weight: torch.Tensor, shard_id: str | None = None) -> None:
    """vLLM's loaders would cast a weight that is not FP8, and leave it without scales."""
    stored, place = loaded_weight, param.data
    if shard_id is not None:
        place = place[edges["qkv".index(shard_id)] : edges["qkv".index(shard_id) + 1]]
    is_fp8 = stored.element_size() == 1 and stored.dtype != torch.float8_e8m0fnu
    if stored.shape != place.shape or (stored.dtype != place.dtype and (is_fp8 or place.dtype == E4M3)):
        raise Unsupported(
            f"{name} is stored as {tuple(stored.shape)} of {stored.dtype}, but the model's configuration makes it "
            f"{tuple(place.shape)} of {place.dtype}. Is modules_to_not_convert right?"
        )
    place.copy_(stored)
