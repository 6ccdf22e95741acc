"""Starts the real vLLM engine on a random model. Each engine needs a process, since a plug-in cannot be removed."""

from __future__ import annotations

import argparse
import multiprocessing
import os
from importlib import metadata
from pathlib import Path
from typing import Any

from ssd_qualify.errors import Refusal

from . import runner

FAMILIES = ("mamba2", "hybrid")
HEADDIM, DSTATE, MAX_LENGTH = 64, 128, 4096
BLOCK_SCALED = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # which would compile C++ as it starts
    "VLLM_LOGGING_LEVEL": "WARNING",
    "HF_HUB_OFFLINE": "1",
}


def parser(description: str | None, name: str) -> argparse.ArgumentParser:
    options = runner.parser(description, name)
    options.set_defaults(timeout=900)
    options.add_argument("--attention", metavar="BACKEND", help="in place of the one that vLLM would choose")
    return options


def prepare() -> str:
    """Returns vLLM's version."""
    try:
        version = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        raise Refusal("this needs vLLM; install it in this environment") from None
    if not metadata.entry_points(group="vllm.general_plugins", name="ssd_kernels"):
        raise Refusal("vLLM would not find the plug-in; run `pip install .` in its environment")
    os.environ.update({**_ENVIRONMENT, **os.environ})
    multiprocessing.set_forkserver_preload(["vllm.entrypoints.llm"])  # which vLLM itself imports before it forks
    return version


def new_worker(timeout: float) -> runner.Worker:
    worker = runner.Worker(timeout)
    worker.start("forkserver")
    return worker


def describe(family: str, hidden: int, groups: int, layers: int, vocabulary: int) -> Any:
    """The model's configuration. A hybrid's every fourth layer is attention."""
    import transformers

    heads = 2 * hidden // HEADDIM
    shared: dict[str, Any] = {"vocab_size": vocabulary, "hidden_size": hidden, "num_hidden_layers": layers}
    shared.update(dtype="bfloat16", tie_word_embeddings=False)
    if family == "mamba2":
        return transformers.Mamba2Config(
            architectures=["Mamba2ForCausalLM"], num_heads=heads, head_dim=HEADDIM, state_size=DSTATE, n_groups=groups,
            **shared,
        )  # fmt: skip
    return transformers.GraniteMoeHybridConfig(
        architectures=["GraniteMoeHybridForCausalLM"], mamba_n_heads=heads, mamba_d_head=HEADDIM, mamba_d_state=DSTATE,
        mamba_n_groups=groups, layer_types=["attention" if at % 4 == 2 else "mamba" for at in range(layers)],
        num_attention_heads=hidden // 64, num_key_value_heads=max(hidden // 256, 2), position_embedding_type="nope",
        num_local_experts=0, num_experts_per_tok=0, shared_intermediate_size=2 * hidden, intermediate_size=2 * hidden,
        attention_multiplier=0.125, embedding_multiplier=3.0, residual_multiplier=0.7, logits_scaling=1.5,
        max_position_embeddings=MAX_LENGTH, **shared,
    )  # fmt: skip


def block_scaled(k: Any, model: Any) -> dict[str, Any]:
    """The tensors of the checkpoint that BLOCK_SCALED describes, with the values that precision="fp8" multiplies."""
    stored = dict(model.state_dict())
    for name in [name for name in stored if name.endswith(("_proj.weight", "_linear.weight", "_proj"))]:
        stored[name], stored[f"{name}_scale_inv"] = k.quantize(stored[name], (128, 128))
    return stored


def start(bundle: Path, model: str, mode: str, **options: Any) -> Any:
    """An `LLM`, whose mode is "stock", "plain" or "exact"."""
    os.environ["SSD_KERNELS_BUNDLE"] = "" if mode == "stock" else str(bundle.resolve())
    os.environ["VLLM_BATCH_INVARIANT"] = str(int(mode == "exact"))
    from vllm import LLM, ModelRegistry
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    for name in ("Mamba2ForCausalLM", "GraniteMoeHybridForCausalLM"):  # or vLLM starts a process to inspect them
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    # Engines share the GPU, so each is given its cache's size, and claims no share of the rest.
    llm = LLM(model, skip_tokenizer_init=True, max_model_len=MAX_LENGTH, gpu_memory_utilization=0.01, **options)
    (layers,) = llm.apply_model(lambda model: {type(module).__name__ for module in model.modules()})
    if (wanted := "MambaMixer2" if mode == "stock" else f"{mode.title()}Mixer") not in layers:
        raise AssertionError(f"the engine has no {wanted}")
    return llm


def greedy(tokens: int, **options: Any) -> Any:
    from vllm import SamplingParams

    return SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True, detokenize=False, **options)
