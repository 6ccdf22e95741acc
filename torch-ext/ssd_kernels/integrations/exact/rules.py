"""What becomes of each module of an exact model. One that is not listed here is refused."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ...attention.validation import MAX_HEADDIM
from ...common.routes import MAX_DSTATE
from ...conv.routes import MAX_WIDTH
from ...runtime.tensors import DTYPE_NAMES
from ...runtime.torch_compat import ORDINARY, has_hooks
from ..recasting import ORIGINAL, check_own_forward, original
from . import experts, fp8, model, modules

_FAMILIES = ("Mamba2", "Bamba", "Zamba2", "NemotronH", "FalconH1", "GraniteMoeHybrid")
_SOURCES: tuple[str, ...] = ("torch.nn.modules.", "transformers.models.", "transformers.activations")
_SOURCES += ("transformers.integrations.finegrained_fp8",)
_MIXERS = ("Mixer", "MambaMixer", "Mamba2Mixer", "MambaLayer")

# By the name of the class that defines a module's `forward`, with its family or without.
_FORWARDS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_MIXERS, modules.mixer),
    **dict.fromkeys(("RMSNormGated", "MambaRMSNormGated"), modules.gated_norm),
    "Linear": modules.linear,
    "RMSNorm": modules.rms_norm,
    "RotaryEmbedding": modules.rotary_embedding,
    "Mamba2Block": modules.mamba2_block,
    "BambaMLP": modules.bamba_mlp,
    "FalconH1MLP": modules.falcon_mlp,
    "GraniteMoeHybridMLP": modules.granite_mlp,
    "NemotronHMLP": modules.nemotron_mlp,
    "Zamba2MLP": modules.zamba_mlp,
    "NemotronHTopkRouter": experts.nemotron_router,
    "Experts": experts.experts,
    "FP8Linear": fp8.linear,
    "FP8Experts": experts.fp8_experts,
}
_IN_FP8: dict[str, Callable[..., Any]] = {"Linear": fp8.linear, "Experts": experts.fp8_experts}
_FROM_STOCK = {"Attention": modules.self_attention, "GraniteMoeHybridTopKRouter": experts.granite_router}
# These only pass tensors on, or add and scale them element by element. A mixer reads the weights of its Conv1d.
_KEPT = (
    *("Module", "Embedding", "Identity", "Sequential", "Conv1d", *modules.ACTIVATIONS),
    *("DecoderLayer", "AttentionDecoderLayer", "MambaDecoderLayer", "HybridLayer", "NemotronHBlock", "MoE"),
    "ForSequenceClassification",
)
_KNOWN = {*_FORWARDS, *_FROM_STOCK, *_KEPT, "Model", "ForCausalLM"}


def _kind(cls: type) -> str | None:
    """Its name in the tables, or None."""
    base = next(base for base in cls.__mro__ if "forward" in vars(base))
    name, source = base.__name__, base.__module__
    if not source.startswith(_SOURCES):
        return None
    short = next((name[len(family) :] for family in _FAMILIES if name.startswith(family)), name)
    return name if name in _KNOWN else short if short in _KNOWN else None


def check(named: Sequence[tuple[str, nn.Module]]) -> None:
    """Raises ValueError for the first module that cannot be made exact."""
    kinds = {name: _kind(original(module)) for name, module in named}
    device = next(named[0][1].parameters()).device
    for name, module in named:
        check_own_forward(name, module)
        reason = next(_objections(module, kinds[name], kinds.get(name.rpartition(".")[0]), device), None)
        if reason:
            raise ValueError(f"{name} is a {type(module).__name__} that cannot be made exact: {reason}")
    if "Model" not in kinds.values():
        raise ValueError(f"model is a {type(named[0][1]).__name__}, but only a whole model can be made exact")


def _objections(module: Any, kind: str | None, parent: str | None, device: torch.device) -> Iterator[str]:
    if kind is None or (kind == "Conv1d" and parent not in _MIXERS):
        yield "its forward is none of those that have an exact form"
    stored = fp8.stored_parameters(module) if kind in fp8.STORED else {}
    yield from fp8.objections(module) if stored else ()
    for name, tensor in module.named_parameters(recurse=False):
        if type(tensor) not in ORDINARY or not (tensor.dtype in DTYPE_NAMES or name in stored):
            yield f"its {name} is a {type(tensor).__name__} of {tensor.dtype}, not a plain one of float32, bf16 or fp16"
        if tensor.device != device:
            yield f"its {name} is on {tensor.device}, and other weights are on {device}"
    if getattr(getattr(module, "_hf_hook", None), "offload", False):
        yield "its weights are offloaded"
    if (kind == "Conv1d" or kind in modules.ACTIVATIONS) and has_hooks(module):
        yield "it has hooks, but a kernel would take its place"
    if kind == "Embedding" and module.max_norm is not None:
        yield "its max_norm changes its weights"
    if kind == "RotaryEmbedding" and ("dynamic" in module.rope_type or module.rope_type == "longrope"):
        yield f"the angles of its rope_type, {module.rope_type!r}, depend on the longest sequence"
    if kind == "Attention" and module.attention_dropout:
        yield f"its attention_dropout is {module.attention_dropout}, not 0"
    limits = {"ssm_state_size": MAX_DSTATE, "conv_kernel_size": MAX_WIDTH} if kind in _MIXERS else {}
    for name, most in ({"head_dim": MAX_HEADDIM} if kind == "Attention" else limits).items():
        if getattr(module, name) > most:
            yield f"its {name} is {getattr(module, name)}, above {most}"


def in_fp8(named: Sequence[tuple[str, nn.Module]]) -> set[nn.Module]:
    """The modules that precision="fp8" changes. A head lies outside the base model, and keeps its dtype."""
    inner = {each for _, base in named if _kind(original(base)) == "Model" for each in base.modules()}
    return {module for module in inner if _kind(original(module)) in _IN_FP8}


@functools.cache
def exact_class(cls: Any, uses_graphs: bool, is_fp8: bool) -> Any:
    """A subclass of the same name, or `cls` if its code can stay."""
    kind = _kind(cls)
    if kind == "Model":
        members = model.base_members(cls, uses_graphs)
    elif kind == "ForCausalLM":
        members = model.head_members(cls, _warn_of_newcomers)
    elif kind in _FROM_STOCK:
        members = {"forward": _FROM_STOCK[kind](cls.forward)}
    elif kind in _FORWARDS:
        members = {"forward": (_IN_FP8 if is_fp8 else _FORWARDS)[kind]}
    else:
        return cls

    def __reduce_ex__(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (cls, uses_graphs, is_fp8), self.__getstate__()  # type: ignore[no-untyped-call]

    members["kernel_layer_name"] = _Absent()  # or `kernelize` would put another kernel in its place
    return type(
        cls.__name__, (cls,), {**members, "__module__": cls.__module__, "__reduce_ex__": __reduce_ex__, ORIGINAL: cls}
    )


class _Absent:
    """Hides an attribute of a base class."""

    def __get__(self, *_: object) -> None:
        raise AttributeError


def _warn_of_newcomers(root: nn.Module) -> None:
    """Such as the head that `resize_token_embeddings` makes, or an adapter."""
    if not all(map(_is_exact, set(map(type, root.modules())))):
        name = next(name for name, module in root.named_modules(prefix="model") if not _is_exact(type(module)))
        warnings.warn(
            f"{name} was added after switch(exact=True), so the model is not exact; switch it again", stacklevel=2
        )


def _is_exact(cls: type) -> bool:
    return hasattr(cls, ORIGINAL) or _kind(cls) in _KEPT


def _blank(cls: Any, uses_graphs: bool, is_fp8: bool = False) -> object:
    """What a copy or a pickle starts from, since an exact class cannot be imported by name."""
    return object.__new__(exact_class(cls, uses_graphs, is_fp8))
