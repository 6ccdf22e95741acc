"""vLLM's Mamba-2 layer, with the bundle between its projections."""

from __future__ import annotations

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

from . import source, steps, support
from .steps import Part, PlainStep


class Mixer(MambaMixer2):
    """What both modes share. A mode gives `serve`, which fills `out` from a step's `xBC` and `dt`."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        config = get_current_vllm_config()
        support.check_layer(self, config)
        self.rounds_stochastically = config.mamba_config.enable_stochastic_rounding

    def conv_ssm_forward(self, projected_states: torch.Tensor, output: torch.Tensor) -> None:
        described = get_forward_context().attn_metadata
        step = None if described is None else described.get(self.prefix)
        if step is None:  # vLLM is measuring its memory, and has no cache yet
            output.zero_()
            return
        # The gate comes first, unless it has a projection of its own.
        heads = self.tped_dt_size
        xBC, dt = projected_states[:, -heads - self.tped_conv_size : -heads], projected_states[:, -heads:]
        self.serve(step, xBC, dt, output.view(-1, heads, self.head_dim))

    def serve(self, step: Any, xBC: torch.Tensor, dt: torch.Tensor, out: torch.Tensor) -> None:
        raise NotImplementedError

    def conv_state(self) -> Any:
        """(slots, dim, state length)"""
        return self.kv_cache[0] if is_conv_state_dim_first() else self.kv_cache[0].mT

    def convolved(self, xBC: torch.Tensor, slots: torch.Tensor, part: Part, **options: Any) -> list[torch.Tensor]:
        """x, B and C."""
        inputs = self.conv_state(), xBC, self.conv_weights, self.conv1d.bias, slots, part.cu_seqlens
        mixed = source.load().paged_conv(*inputs, activation=self.activation, padding_slot=NULL_BLOCK_ID, **options)
        widths = self.head_dim, self.ssm_state_size, self.ssm_state_size
        pieces = self.split_hidden_states_B_C_fn(mixed)
        return [piece.unflatten(1, (-1, width)) for piece, width in zip(pieces, widths, strict=True)]

    def scan_options(self) -> dict[str, Any]:
        return {"D": self.D, "dt_bias": self.dt_bias, "dt_softplus": True}


class PlainMixer(Mixer):
    """It keeps vLLM's own states, so all that copies or transfers them works as it did."""

    def get_attn_backend(self) -> type[steps.PlainBackend]:
        return steps.PlainBackend

    def serve(self, step: Any, xBC: torch.Tensor, dt: torch.Tensor, out: torch.Tensor) -> None:
        step = steps.plain(step)
        for part, run in ((step.decodes, self.decode), (step.prefills, self.prefill)):
            if part is not None:
                run(step, part, xBC[part.tokens], dt[part.tokens], out[part.tokens])

    def decode(self, step: PlainStep, part: Part, xBC: torch.Tensor, dt: torch.Tensor, out: torch.Tensor) -> None:
        accepted = step.accepted
        x, B, C = self.convolved(xBC, part.slots[:, 0], part, accepted=accepted)
        seed = torch.randint(2**62, (1,), device=x.device) if self.rounds_stochastically else None
        source.load().paged_decode(
            self.kv_cache[1], x, dt, self.A, B, C, part.slots, part.cu_seqlens, accepted=accepted, seed=seed,
            padding_slot=NULL_BLOCK_ID, out=out, **self.scan_options(),
        )  # fmt: skip

    def prefill(self, step: PlainStep, part: Part, xBC: torch.Tensor, dt: torch.Tensor, out: torch.Tensor) -> None:
        options = {"has_initial_state": step.has_initial_state}
        x, B, C = self.convolved(xBC, part.slots, part, **options)
        if (checkpoints := step.checkpoints) is not None:
            positions, slots = checkpoints.checkpoint_offsets, checkpoints.state_indices
            options.update(checkpoint_positions=positions, checkpoint_slots=slots)
            assert part.cu_seqlens is not None
            self._keep_inputs(xBC, part.cu_seqlens[:-1] + positions, slots)
        source.load().paged_prefill(
            self.kv_cache[1], x, dt, self.A, B, C, part.slots, part.cu_seqlens, padding_slot=NULL_BLOCK_ID, out=out,
            **options, **self.scan_options(),
        )  # fmt: skip

    def _keep_inputs(self, xBC: torch.Tensor, ends: torch.Tensor, slots: torch.Tensor) -> None:
        """The convolution's part of each checkpoint. vLLM puts none nearer to its piece's start than the halo."""
        halo = self.conv_kernel_size - 1
        state, tokens = self.conv_state()[:, :, :halo], ends[:, None] + torch.arange(-halo, 0, device=ends.device)
        inputs = xBC[tokens.clamp(min=0)].mT.to(state.dtype)
        state[slots] = torch.where((slots != NULL_BLOCK_ID)[:, None, None], inputs, state[slots])
