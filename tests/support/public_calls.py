"""One small, valid call of each public function, by keyword, for tests that change one argument at a time."""

import torch


def calls(k, device, length=3):
    """name -> (function, arguments). Every call has tensors of its own."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape):
        return torch.rand(shape, generator=generator).to(device)

    def integers(*values):
        return torch.tensor(values, device=device)

    def cache():
        return k.StreamCache(12, 2, 4, 1, 4, dtype=torch.float32, device=device, conv_width=2, window=2)

    def tokens():
        return {
            **{"x": draw(1, length, 2, 4), "dt": draw(1, length, 2), "A": -draw(2), "B": draw(1, length, 1, 4)},
            **{"C": draw(1, length, 1, 4), "D": draw(2), "z": draw(1, length, 2, 4), "dt_bias": draw(2)},
            **{"dt_softplus": True, "dt_limit": (0.25, 1.5)},
        }

    def epilogue(*shape):
        return {"bias": draw(8), "alpha": 2.0, "beta": 0.0, "clamp": (0.5, 4.0), "residual": draw(*shape)}

    def norm():
        tensors = {"x": draw(length, 8), "weight": draw(8), "bias": draw(8), "z": draw(length, 8)}
        return {**tensors, "eps": 0.125, "group_size": 4, "norm_before_gate": False}

    def filled():
        made = cache()
        made.scan(**tokens(), slots=[1])
        return made

    scan = {**tokens(), "chunk_size": 64, "initial_states": draw(1, 2, 4, 4), "cu_seqlens": integers(0, 1, length)}
    scan.update(seq_idx=integers([0] * length), return_final_states=True, return_varlen_states=False)
    mixer = {"zxbcdt": draw(1, length, 26), "conv1d_weight": draw(16, 2), "conv1d_bias": draw(16), "dt_bias": draw(2)}
    mixer.update(A=-draw(2), D=draw(2), chunk_size=64, initial_states=draw(1, 2, 4, 4), dt_limit=(0.25, 1.5))
    mixer.update(seq_idx=integers([0] * length), return_final_states=False, rmsnorm_weight=draw(8), rmsnorm_eps=0.125)
    mixer.update(outproj_weight=draw(3, 8), outproj_bias=draw(3), headdim=4, ngroups=1, norm_before_gate=False)
    update = {"state": draw(2, 2, 4, 4), "x": draw(1, 2, 4), "dt": draw(1, 2, 4), "A": -draw(2, 4, 4)}
    update.update(B=draw(1, 1, 4), C=draw(1, 1, 4), D=draw(2, 4), z=draw(1, 2, 4), dt_bias=draw(2, 4))
    update.update(dt_softplus=True, state_batch_indices=integers(1))
    conv = {"x": draw(1, 4, length), "weight": draw(4, 2), "bias": draw(4), "seq_idx": integers([0] * length)}
    conv.update(initial_states=draw(1, 4, 2), return_final_states=True, dilation=2)
    step = {"x": draw(1, 4, length), "conv_state": draw(2, 4, 2), "weight": draw(4, 2), "bias": draw(4)}
    step.update(cache_seqlens=integers(1), conv_state_indices=integers(1), cu_seqlens=integers(0, length))
    image = {"input": draw(1, 4, length, 3), "weight": draw(2, 2, 1, 2), "bias": draw(2)}
    grouped = {"a": draw(length, 8), "b": draw(2, 8, 8), "row_counts": integers(1, length - 1)}
    pieces = {"x": draw(1, length, 16), "weight": draw(16, 2), "bias": draw(16)}
    block = {"x": draw(length, 8), "weight": draw(8), "bias": draw(8), "residual": draw(length, 8)}
    packed = {"x": draw(length, 4), "cu_seqlens": integers(0, 1, length)}
    attend = {"q": draw(1, length, 2, 4), "k": draw(1, 4, 1, 4), "v": draw(1, 4, 1, 4), "causal": True, "scale": 0.25}
    paged = {"block_table": integers([0]), "key_ends": integers(3), "cu_seqlens": integers(0, length)}

    def flat(**more):
        given = {name: value[0] if name in ("x", "dt", "B", "C", "z") else value for name, value in tokens().items()}
        lists = {"slots": integers(1), "cu_seqlens": integers(0, length), "padding_slot": 0}
        return {"state": draw(4, 2, 4, 4).half(), **given, **lists, "out": draw(length, 2, 4), **more}

    drafts = flat(slots=integers([1, 2, 3]), accepted=integers(2), destinations=integers(3), seed=integers(5))
    del drafts["dt_limit"]
    known = {"has_initial_state": integers(True)}
    sliding = {"conv_state": draw(2, 4, 4), "x": draw(length, 4), "weight": draw(4, 2), "bias": draw(4), **known}
    sliding.update(
        slots=integers(1), cu_seqlens=integers(0, length), accepted=integers(2), padding_slot=0, max_seqlen=4
    )
    pages = torch.zeros(2, 9216, dtype=torch.uint8, device=device)
    scaled = {"a": draw(length, 8).to(torch.float8_e4m3fn), "b": draw(8, 8).to(torch.float8_e5m2)}
    scaled.update(a_scale=draw(length, 1), b_scale=draw(1, 1))
    return {
        "quantize": (lambda x: k.quantize(x)[1], {"x": draw(length, 8)}),
        "quantized_rmsnorm": (lambda x: k.quantized_rmsnorm(x, None, None)[1], {"x": draw(length, 8)}),
        "scaled_gemm": (lambda **given: k.scaled_gemm(**given, out_dtype=torch.float32), scaled | epilogue(length, 8)),
        "fp8_linear": (lambda **given: k.linear(**given, precision="fp8"), {"x": draw(1, 2, 8), "weight": draw(8, 8)}),
        "paged_conv": (k.paged_conv, sliding),
        "paged_decode": (k.paged_decode, drafts),
        "paged_prefill": (
            k.paged_prefill,
            flat(**known, checkpoint_positions=integers(2), checkpoint_slots=integers(2)),
        ),
        "paged_cache": (
            k.PagedStreamCache(pages, 2, 4, 1, 4, dtype=torch.float32, padding_slot=0).scan,
            {**tokens(), "slots": integers(1), "seq_lens": integers(length), "out": draw(1, length, 2, 4)},
        ),
        "sharded_rmsnorm": (
            lambda **given: k.sharded_rmsnorm_fn(**given, group=lambda own: torch.stack((own, 2 * own))),
            {"x": draw(length, 8), "weight": draw(8), "z": draw(length, 8), "eps": 0.125},
        ),
        "attention": (k.attention, {**attend, "window": 2, "key_starts": integers(1), "key_ends": integers(4)}),
        "attention_into": (k.attention, {**attend, "q": draw(1, length, 2, 4), **paged, "out": draw(1, length, 2, 4)}),
        "scan": (k.mamba_chunk_scan_combined, scan),
        "mixer": (k.mamba_split_conv1d_scan_combined, {**mixer, "mask": integers([1] * length)}),
        "state_update": (k.selective_state_update, update),
        "conv": (k.causal_conv1d_fn, conv),
        "conv_update": (k.causal_conv1d_update, step),
        "conv2d": (k.conv2d, {**image, "stride": (1, 2), "padding": 1, "dilation": (2, 1), "groups": 2}),
        "rmsnorm": (k.rmsnorm_fn, norm()),
        "layernorm": (k.layernorm_fn, {**norm(), "is_rms_norm": False}),
        "residual_norm": (k.layer_norm_fn, {**block, "eps": 0.125, "dropout_p": 0.0, "prenorm": True}),
        "varlen_states": (k.causal_conv1d_varlen_states, {**packed, "state_len": 2}),
        "gemm": (k.gemm, {"a": draw(length, 8), "b": draw(8, 8), **epilogue(length, 8)}),
        "gemm_into": (k.gemm, {"a": draw(length, 8), "b": draw(8, 8), "out": draw(length, 8), "beta": 0.5}),
        "batched_gemm": (k.batched_gemm, {"a": draw(2, length, 8), "b": draw(2, 8, 8), **epilogue(2, length, 8)}),
        "grouped_gemm": (k.grouped_gemm, {**grouped, **epilogue(length, 8)}),
        "linear": (k.linear, {"x": draw(1, length, 8), "weight": draw(8, 8), "bias": draw(8)}),
        "gated_activation": (k.gated_activation, {"gate": draw(length, 8), "value": draw(length, 8)}),
        "row_mean": (k.row_mean, {"x": draw(length, 8)}),
        "token_logprobs": (k.token_logprobs, {"logits": draw(2, 8), "tokens": integers(1, 7), "temperature": 0.5}),
        "combine_experts": (
            k.combine_experts,
            {"outputs": draw(4, 8), "rows": integers([3, 0]), "weights": draw(1, 2)},
        ),
        "cache.scan": (cache().scan, {**tokens(), "slots": [1, 2], "cu_seqlens": [0, 1, length], "max_seqlen": 40}),
        "cache.conv": (cache().conv, {**pieces, "slots": [1, 2], "cu_seqlens": [0, 1, length]}),
        "cache.reset": (cache().reset, {"slots": [1, 2]}),
        "cache.copy": (cache().copy, {"sources": 2, "destinations": [3, 4]}),
        "cache.rewind": (lambda **given: filled().rewind(**given), {"slots": [1], "counts": 2}),
        "cache.state": (
            lambda **given: filled().state(**given),
            {"slots": [1], "A": -draw(2), "dt_bias": draw(2), "dt_softplus": True, "dt_limit": (0.25, 1.5)},
        ),
    }


OPERATIONS = (
    *("scan", "mixer", "state_update", "conv", "conv_update", "rmsnorm", "layernorm", "gemm", "gemm_into"),
    *("batched_gemm", "grouped_gemm", "linear", "cache.scan", "cache.conv"),
    *("residual_norm", "varlen_states"),
    *("attention", "attention_into"),
    "conv2d",
    *("paged_conv", "paged_decode", "paged_prefill", "paged_cache", "sharded_rmsnorm"),
    *("gated_activation", "row_mean", "token_logprobs", "combine_experts"),
    *("quantize", "quantized_rmsnorm", "scaled_gemm", "fp8_linear"),
)
