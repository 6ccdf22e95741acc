"""Whole models of the six families, and the ways of running them that must give the same bits."""

import torch

from tests.support.transformers_models import VOCABULARY, small_model

_ROPE = {"num_key_value_heads": 1}
_KINDS = ["linear_attention", "full_attention"]
# With every part that the family can have: experts, adapters, multipliers, rotations and grouped heads.
CHANGES = {
    "mamba2": {"num_hidden_layers": 3},
    "bamba": {**_ROPE, "attention_bias": True, "mlp_bias": True},
    "zamba2": {
        **{"num_hidden_layers": 2, "layers_block_type": ["hybrid"] * 2, "num_mem_blocks": 1},
        **{"use_mem_rope": True, "use_shared_attention_adapter": True, "adapter_rank": 8},
    },
    "nemotron_h": {
        **{**_ROPE, "layers_block_type": [*_KINDS, "moe", "mlp"], "n_routed_experts": 8, "num_experts_per_tok": 3},
        **{"n_group": 2, "topk_group": 1, "moe_intermediate_size": 24, "moe_shared_expert_intermediate_size": 8},
        **{"moe_latent_size": 8, "routed_scaling_factor": 1.5},
    },
    "falcon_h1": {
        **{**_ROPE, "ssm_in_multiplier": 0.7, "key_multiplier": 1.3, "mlp_multipliers": [0.9, 1.1]},
        "ssm_multipliers": [0.9, 1.1, 0.8, 1.2, 0.7],
    },
    "granitemoehybrid": {
        **{**_ROPE, "num_local_experts": 5, "num_experts_per_tok": 2, "position_embedding_type": "rope"},
        **{"residual_multiplier": 0.7, "logits_scaling": 1.5},
    },
}
NEW = 6  # tokens to generate


def whole_model(family, device, dtype=torch.float32, **changes):
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    return small_model(family, device, **{"groups": 2, **tokens, **CHANGES[family], **changes}).to(dtype)


def prompts(device, lengths=(61, 9, 40)):
    """Padded on the left. Generation takes the first across the end of a block of the scan."""
    tokens = torch.randint(3, VOCABULARY, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(1))
    mask = (torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]).long()
    return (tokens * mask).to(device), mask.to(device)


def generate(model, tokens, mask, **options):
    options = {"max_new_tokens": NEW, "do_sample": False, **options}
    return model.eval().generate(
        tokens, attention_mask=mask, output_logits=True, return_dict_in_generate=True, **options
    )


def train_logits(model, tokens, **keywords):
    logits = model.train()(tokens, **keywords).logits
    assert logits.requires_grad
    return logits.detach().float()


def gap(found, wanted):
    """The largest difference. It is NaN if either has one, or if there is too little in them to tell."""
    assert found.shape == wanted.shape and wanted.std() > 0.1
    return float((found - wanted).abs().max())


def _gap_of_generation(model, tokens, mask, **options):
    """Against a training pass over each sequence alone, with no padding."""
    result = generate(model, tokens, mask, **options)
    seen = torch.stack(result.logits, 1)
    rows = [row[len(real) - int(real.sum()) : -1] for row, real in zip(result.sequences, mask, strict=True)]
    return gap(seen, torch.cat([train_logits(model, row[None])[:, -seen.shape[1] :] for row in rows]))


def alone(model):
    return _gap_of_generation(model, *prompts(model.device, (61,)))


def batched(model):
    return _gap_of_generation(model, *prompts(model.device, (11, 11)), do_sample=True)


def padded(model):
    return _gap_of_generation(model, *prompts(model.device))


def in_pieces(model):
    """The first piece is all padding, and the last has one token."""
    tokens, mask = (torch.nn.functional.pad(each, (20, 0)) for each in prompts(model.device))
    return _gap_of_generation(model, tokens, mask, prefill_chunk_size=20)


def padded_or_packed_training(model):
    tokens, mask = prompts(model.device)
    result = generate(model, tokens, mask)
    seen, whole = torch.stack(result.logits, 1), result.sequences[:, :-1]
    real = torch.nn.functional.pad(mask, (0, NEW - 1), value=1).bool()
    found = [train_logits(model, whole, attention_mask=real)[:, -NEW:]]
    ends = real.sum(1).cumsum(0)
    for keywords in (
        {"cu_seq_lens_q": torch.nn.functional.pad(ends, (1, 0)).int()},
        {"seq_idx": real.nonzero()[None, :, 0].int()},
        {"position_ids": (real.cumsum(1) - 1)[real][None]},
    ):
        logits = train_logits(model, whole[real][None], **keywords)[0]
        found.append(torch.stack([logits[end - NEW : end] for end in ends.tolist()]))
    return gap(torch.stack(found), seen.expand(len(found), *seen.shape))


def beams(model):
    tokens, mask = prompts(model.device, (61, 9))
    result = generate(model, tokens, mask, num_beams=3, num_return_sequences=2, output_scores=True)
    paths = result.beam_indices.long()
    assert (paths.diff(dim=1) != 0).any(), "no beam changed its place"
    seen = torch.stack([logits[rows] for logits, rows in zip(result.logits, paths.T, strict=True)], 1)
    real = torch.nn.functional.pad(mask, (0, NEW - 1), value=1).repeat_interleave(2, 0)
    return gap(seen, train_logits(model, result.sequences[:, :-1], attention_mask=real)[:, -NEW:])


def prompt_lookup(model):
    """The prompt holds every token, so each step has drafts, most of which are rejected."""
    tokens, mask = prompts(model.device, (61,))
    tokens[0, :VOCABULARY] = torch.arange(VOCABULARY)
    lengths = []
    hook = model.get_input_embeddings().register_forward_hook(lambda _, given, __: lengths.append(given[0].shape[1]))
    found = _gap_of_generation(model, tokens, mask, prompt_lookup_num_tokens=3, max_new_tokens=10)
    hook.remove()
    assert 4 in lengths, "there were no drafts"
    return found


MODES = {
    mode.__name__: mode for mode in (alone, batched, padded, in_pieces, padded_or_packed_training, beams, prompt_lookup)
}
