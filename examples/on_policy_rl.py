"""A few steps of on-policy RL on a small hybrid of Mamba-2, attention and experts. It needs transformers.

The policy is rewarded for generating even tokens. Each step samples with `generate`, and scores the samples again in a
training pass. The model is exact, so the importance ratio between the two is exactly 1 and needs no correction.
Usage: python examples/on_policy_rl.py [BUNDLE]
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

import kernels
import torch
from transformers import GraniteMoeHybridConfig, GraniteMoeHybridForCausalLM

VOCABULARY, PROMPTS, SAMPLES, PROMPT_LENGTH, NEW_TOKENS = 64, 2, 8, 12, 8
TEMPERATURE = 0.9
SIZES: dict[str, Any] = {
    **{"vocab_size": VOCABULARY, "hidden_size": 128, "pad_token_id": 0, "eos_token_id": None},
    **{"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    **{"mamba_n_heads": 4, "mamba_d_state": 64, "num_attention_heads": 2, "num_key_value_heads": 1},
    **{"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64, "shared_intermediate_size": 128},
}


def step(k: Any, model: Any, optimizer: torch.optim.Optimizer) -> tuple[float, torch.Tensor]:
    """Returns the mean reward, and each sampled token's importance ratio."""
    lengths = torch.randint(3, PROMPT_LENGTH + 1, (PROMPTS, 1))
    mask = (torch.arange(PROMPT_LENGTH, 0, -1) <= lengths).long()  # padded on the left
    prompts = torch.randint(1, VOCABULARY, mask.shape) * mask
    prompts, mask = (each.repeat_interleave(SAMPLES, 0).to(model.device) for each in (prompts, mask))

    sampling = {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0, "max_new_tokens": NEW_TOKENS}
    rollout = model.eval().generate(
        prompts, attention_mask=mask, output_logits=True, return_dict_in_generate=True, **sampling
    )
    actions = rollout.sequences[:, PROMPT_LENGTH:]
    sampled = k.token_logprobs(torch.stack(rollout.logits, 1), actions, temperature=TEMPERATURE)
    rewards = (actions % 2 == 0).float().mean(1).view(PROMPTS, SAMPLES)
    advantages = (rewards - rewards.mean(1, keepdim=True)).view(-1, 1)

    mask = torch.nn.functional.pad(mask, (0, NEW_TOKENS), value=1)
    logits = model.train()(rollout.sequences, attention_mask=mask).logits[:, PROMPT_LENGTH - 1 : -1]
    ratios = (k.token_logprobs(logits, actions, temperature=TEMPERATURE) - sampled).exp()
    optimizer.zero_grad()
    (-ratios * advantages).mean().backward()
    optimizer.step()
    return float(rewards.mean()), ratios.detach()


def main() -> int:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("bundle", type=Path, nargs="?", default=Path("result"))
    options.add_argument("--steps", type=int, default=12)
    given = options.parse_args()
    if given.steps < 1:
        options.error("--steps must be at least 1")
    has_gpu = torch.cuda.is_available()
    variant = given.bundle / ("torch-cpu" if not has_gpu else "torch-rocm" if torch.version.hip else "torch-cuda")
    if not variant.is_dir():
        options.error(f"there is no {variant}; run `make build`")
    k = kernels.get_local_kernel(variant)

    torch.manual_seed(0)
    model: Any = GraniteMoeHybridForCausalLM(GraniteMoeHybridConfig(**SIZES))
    k.switch(model.to("cuda" if has_gpu else "cpu", torch.bfloat16), exact=True, graphs=has_gpu)
    optimizer, is_exact = torch.optim.Adam(model.parameters(), 5e-3), True
    print("step  reward  importance ratios")
    for index in range(given.steps):
        reward, ratios = step(k, model, optimizer)
        print(f"{index:4}{reward:8.3f}  {float(ratios.min())!r} to {float(ratios.max())!r}", flush=True)
        is_exact &= bool((ratios == 1).all())
    print("Every ratio was exactly 1." if is_exact else "Some ratios were NOT 1.")
    return 0 if is_exact else 1


if __name__ == "__main__":
    sys.exit(main())
