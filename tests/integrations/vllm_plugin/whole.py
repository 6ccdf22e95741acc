"""A whole model of vLLM's, fed in chunks and then token by token, beside one pass of the same in transformers."""

import functools
import importlib
import itertools
import json
import logging
import sys
from unittest import mock

import torch

from benchmarks import engines
from tests.support.transformers_models import VOCABULARY, small_model

from . import engine
from .engine import ModelRegistry, configs, process_weights_after_loading

_LENGTH, _PAGE = 80, 16
_CUTS = [(0, 0), (30, 7), (61, 75), *((61 + step, min(75 + step, _LENGTH)) for step in range(1, 20))]
_SETTINGS = {
    "mamba2": {"num_hidden_layers": 2, "residual_in_fp32": True, "time_step_limit": (0.01, 0.5)},
    "granitemoehybrid": {"position_embedding_type": "nope", "residual_multiplier": 0.22, "logits_scaling": 8.0},
}


def _write_keys(self, layer, key, value, kv_cache, slot_mapping):
    """In the place of vLLM's Triton kernel."""
    kv_cache.transpose(1, 2)[slot_mapping // _PAGE, slot_mapping % _PAGE] = torch.cat((key, value), -1)


def _builders(config):
    """Binds each layer's cache, which starts as NaN."""
    for name, layer in config.compilation_config.static_forward_context.items():
        spec = layer.get_kv_cache_spec(config) if engine.IS_OLD else layer.get_kv_cache_config(config).spec
        if hasattr(layer, "impl"):
            shape = 11, layer.num_kv_heads, _PAGE, 2 * layer.head_size
            layer.kv_cache, type(layer.impl).do_kv_cache_update = torch.full(shape, torch.nan).bfloat16(), _write_keys
        else:
            engine.bind(layer, spec, torch.full((11, spec.page_size_bytes), 255, dtype=torch.uint8))
        yield name, layer.get_attn_backend().get_builder_cls()(spec, [name], config, torch.device("cpu"))


def _by_expert(k, x, weights, counts, op):
    return torch.cat([k.linear(rows, weight) for rows, weight in zip(x.split(counts.tolist()), weights, strict=True)])


def _built(place, family, quantization=None, stored_in_fp8=True, settings=None, lost=(), **changes):
    """The bundle, vLLM's configuration and model, and the model in transformers whose weights it has.

    `settings` change vLLM's configuration, and the checkpoint lacks the names that end in `lost`.
    """
    trained = small_model(family, torch.device("cpu"), **_SETTINGS.get(family, {}), **changes).bfloat16()
    described = {**json.loads(trained.config.to_json_string(use_diff=False)), "architectures": [type(trained).__name__]}
    if quantization is not None:
        described["quantization_config"] = {**engines.BLOCK_SCALED, **quantization}
    config = engine.configure(place, model={**described, "max_position_embeddings": 512}, block_size=_PAGE)
    config.attention_config.backend = importlib.import_module(
        "vllm.v1.attention.backends.registry"
    ).AttentionBackendEnum.CUSTOM
    engine.change(config, settings)
    k = sys.modules["ssd_vllm.source"].load()
    # These are the same on a GPU. A CPU's BLAS would let the batch change bits.
    linear, project, k.grouped_gemm = k.linear, k.integrations.exact.modules.project, functools.partial(_by_expert, k)
    k.linear = lambda *given, **fp8: linear(*given, **fp8) if fp8 else project(*given)
    stored = engines.block_scaled(k, trained) if quantization is not None and stored_in_fp8 else trained.state_dict()
    with configs.set_current_vllm_config(config), engine.set_default_torch_dtype(torch.bfloat16):
        model = ModelRegistry.models[type(trained).__name__].load_model_cls()(vllm_config=config)
        model.load_weights((_on_disk(name), tensor) for name, tensor in stored.items() if not name.endswith(lost))
        process_weights_after_loading(model, config.model_config, torch.device("cpu"))
    return k, config, model, trained


def _on_disk(name):
    name = name.replace("experts.gate_up_proj", "input_linear.weight").replace("router.", "router.layer.")
    return name.replace("experts.down_proj", "output_linear.weight")


def refusal(place, **options):
    try:
        _built(place, **options)
    except RuntimeError as refused:
        return str(refused)


def differences(place, **options):
    """What the plug-in warns of, and the classes of the experts."""
    with mock.patch.object(logging.getLogger("vllm.ssd_kernels"), "warning") as warn:
        model = _built(place, **options)[2]
    experts = {type(each).__name__ for name, each in model.named_modules() if name.endswith("block_sparse_moe")}
    return [call.args[1] for call in warn.call_args_list], experts


def logprobs(place, family, **options):
    """Of two texts' tokens, from vLLM and from transformers."""
    k, config, model, trained = _built(place, family, **options)
    kinds = {type(weight) for weight in model.parameters() if weight.dim() == 2}
    assert family not in _SETTINGS or kinds == {torch.nn.Parameter}, "a subclass would bypass the plan cache"
    texts = torch.randint(VOCABULARY, (2, _LENGTH + 1))
    with configs.set_current_vllm_config(config):
        builders = dict(_builders(config))

    ours, pages = torch.empty(2, _LENGTH), torch.arange(1, 11, dtype=torch.int32).view(2, 5)
    for starts, ends in itertools.pairwise(_CUTS):
        rows = [row for row in (0, 1) if ends[row] > starts[row]]
        owners, positions = torch.tensor([(row, at) for row in rows for at in range(starts[row], ends[row])]).T
        counts, lengths = torch.tensor([(ends[row] - starts[row], ends[row]) for row in rows], dtype=torch.int32).T
        common = engine.describe(counts, lengths, pages[rows], counts > 1, len(positions))
        steps = {name: builder.build(0, common) for name, builder in builders.items()}
        places = dict.fromkeys(builders, pages[owners, positions // _PAGE].long() * _PAGE + positions % _PAGE)
        with torch.inference_mode(), engine.set_forward_context(steps, config, slot_mapping=places):
            logits = model.compute_logits(model(texts[owners, positions], positions))
            tokens = texts[owners, positions + 1]
            if family in _SETTINGS:
                score = sys.modules["vllm.v1.worker.gpu.sample.logprob"].compute_token_logprobs
                ours[owners, positions] = score(logits, tokens[:, None])[:, 0]
            else:  # whose sampler stays vLLM's Triton kernel
                ours[owners, positions] = k.token_logprobs(logits, tokens)
    k.switch(trained, exact=True, precision=None if config.quant_config is None else "fp8")
    theirs = k.token_logprobs(trained(texts[:, :-1], use_cache=False).logits, texts[:, 1:])
    return ours.flatten().tolist(), theirs.flatten().tolist()
