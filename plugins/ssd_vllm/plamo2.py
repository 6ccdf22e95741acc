"""vLLM 0.26's one Mamba-2 model whose mixer is not a `MambaMixer2`, and would keep vLLM's kernels."""

from __future__ import annotations

from typing import Any

from vllm.model_executor.models import plamo2

from . import Unsupported


class Plamo2ForCausalLM(plamo2.Plamo2ForCausalLM):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        raise Unsupported("it cannot serve PLaMo 2, whose Mamba-2 layers have a class of their own")
