"""Puts the plug-in's layers in the place of vLLM's."""

from __future__ import annotations

import functools

from vllm import envs
from vllm.logger import init_logger
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2, Mixer2RMSNormGated
from vllm.model_executor.models import ModelRegistry
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from . import VARIABLE, exact, source, support
from .mixer import PlainMixer
from .norm import GatedNorm

logger = init_logger("vllm.ssd_kernels")


@functools.cache
def register() -> None:
    k = source.load()
    # vLLM files its compiled graphs under these values. The module's name follows from the bundle's every file.
    envs.environment_variables[VARIABLE] = lambda: k.__name__
    Mixer2RMSNormGated.register_oot(GatedNorm)
    MambaMixer2.register_oot(exact.ExactMixer if support.is_exact() else PlainMixer)
    if support.is_exact():
        exact.describe_pages()
        for name in support.WHOLE_MODELS:
            ModelRegistry.register_model(name, f"{__package__}.models:{name}")
    if support.release() == "0.26":
        ModelRegistry.register_model("Plamo2ForCausalLM", f"{__package__}.plamo2:Plamo2ForCausalLM")
    if not AttentionBackendEnum.CUSTOM.is_overridden():  # by another plug-in
        register_backend(AttentionBackendEnum.CUSTOM, f"{__package__}.attention.Backend")
    logger.info("ssd-kernels serves Mamba-2 layers%s, from %s", " exactly" * support.is_exact(), k.__file__)
