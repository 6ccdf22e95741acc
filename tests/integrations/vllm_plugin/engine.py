"""One of vLLM's Mamba-2 layers, with its real configuration, backend, metadata builder and copy functions.

Only the platform, the scheduler and the allocation of pages are stood in for.
"""

import ctypes
import functools
import json
import math

import torch
import vllm
import vllm.platforms
import vllm.utils.torch_utils
from vllm.platforms.interface import Platform, PlatformEnum


class HostPlatform(Platform):
    """vLLM's own platform for CPUs needs its compiled part."""

    _enum, device_name, device_type, dist_backend = PlatformEnum.OOT, "cpu", "cpu", "gloo"
    simple_compile_backend = "eager"

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, *_, **__):
        return selected_backend.get_path()

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def get_device_communicator_cls(cls):
        return "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"


vllm.platforms._current_platform = HostPlatform()
vllm.utils.torch_utils.PIN_MEMORY = False  # which the import of vLLM has settled already

from vllm import config as configs  # noqa: E402
from vllm.distributed import init_distributed_environment, initialize_model_parallel  # noqa: E402
from vllm.forward_context import set_forward_context  # noqa: E402
from vllm.model_executor.model_loader.utils import process_weights_after_loading  # noqa: E402, F401
from vllm.model_executor.model_loader.weight_utils import default_weight_loader  # noqa: E402
from vllm.model_executor.models import ModelRegistry, mamba2  # noqa: E402
from vllm.plugins import load_general_plugins  # noqa: E402
from vllm.utils.torch_utils import set_default_torch_dtype  # noqa: E402
from vllm.v1.attention.backend import CommonAttentionMetadata  # noqa: E402

IS_OLD = vllm.__version__.startswith("0.26")
HIDDEN, HEADS, HEADDIM, DSTATE, WIDTH = 32, 4, 16, 16, 4
BLOCK, MAX_LENGTH, PAGES, NAME = 48, 384, 80, "backbone.layers.0.mixer"


def configure(place, groups=2, drafts=0, dtype="bfloat16", mamba=None, dstate=DSTATE, model=None, **cache):
    """`model` is the contents of its config.json."""
    rank, ranks, scratch = place
    load_general_plugins()
    if model is None:
        model = {
            "architectures": ["Mamba2ForCausalLM"],
            "model_type": "mamba2",
            "num_hidden_layers": 1,
            "vocab_size": 64,
        }
        model.update(hidden_size=HIDDEN, num_heads=HEADS, head_dim=HEADDIM, state_size=dstate, n_groups=groups)
        model.update(conv_kernel=WIDTH, chunk_size=16)
    (name,) = model["architectures"]
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())  # or vLLM starts a process to ask
    (folder := scratch / f"model-{rank}").mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(model))
    model = configs.ModelConfig(
        str(folder), skip_tokenizer_init=True, dtype=dtype, max_model_len=MAX_LENGTH, enforce_eager=True
    )
    config = configs.VllmConfig(
        model_config=model,
        cache_config=configs.CacheConfig(**{"enable_prefix_caching": False, "block_size": BLOCK, **cache}),
        device_config=configs.DeviceConfig("cpu"),
    )
    # These are set afterwards, since vLLM's own checks of them ask for a GPU.
    config.parallel_config.tensor_parallel_size = ranks
    for name, value in (mamba or {}).items():
        setattr(config.mamba_config, name, type(getattr(config.mamba_config, name))(value))
    if drafts:
        config.speculative_config = configs.SpeculativeConfig(method="ngram", num_speculative_tokens=drafts)
    if not torch.distributed.is_initialized():
        with configs.set_current_vllm_config(config):
            init_distributed_environment(ranks, rank, f"file://{scratch}/store", rank, "gloo")
            initialize_model_parallel(ranks, backend="gloo")
    return config


def change(config, settings):
    """Sets fields by their dotted paths, past vLLM's own checks."""
    for path, value in (settings or {}).items():
        *owners, name = path.split(".")
        setattr(functools.reduce(getattr, owners, config), name, value)
    return config


def build(config):
    with configs.set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        hf = config.model_config.hf_config
        return mamba2.Mamba2DecoderLayer(hf, config.model_config, config.cache_config, prefix="backbone.layers.0").mixer


def bind(mixer, spec, memory):
    if not IS_OLD:
        mixer.bind_kv_cache(memory[:, None, None, : spec.page_size_bytes].view(torch.int8))
        return
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True)]
    parts = zip(memory[:, : sum(sizes)].split(sizes, 1), spec.dtypes, spec.shapes, strict=True)
    mixer.kv_cache = [part.view(dtype).unflatten(1, shape) for part, dtype, shape in parts]


def describe(counts, seq_lens, blocks, is_prefilling, tokens, **more):
    """What a model runner tells the metadata builders of a step."""
    offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
    return CommonAttentionMetadata(
        query_start_loc=offsets, query_start_loc_cpu=offsets, seq_lens=seq_lens, seq_lens_cpu_upper_bound=seq_lens,
        num_reqs=len(counts), num_actual_tokens=tokens, max_query_len=int(counts.max()), is_prefilling=is_prefilling,
        max_seq_len=int(seq_lens.max()), slot_mapping=torch.zeros(tokens).long(), block_table_tensor=blocks, **more,
    )  # fmt: skip


class Request:
    def __init__(self, blocks, length=0):
        self.blocks, self.length, self.accepted = list(blocks), length, 1
        self.column = (length - 1) // BLOCK  # of the block that has its running state, with prefix caching


class Engine:
    """Pages start as NaN, are never cleared, and have padding behind them, as in a hybrid model."""

    def __init__(self, config, weights):
        self.config, self.mixer, self.drafts = config, build(config), config.num_speculative_tokens
        self.caches = config.cache_config.enable_prefix_caching
        for name, parameter in self.mixer.named_parameters():
            getattr(parameter, "weight_loader", default_weight_loader)(parameter, weights[name])
        model = mamba2.Mamba2ForCausalLM
        with configs.set_current_vllm_config(config):
            spec = self.mixer.get_kv_cache_spec(config)
            assert spec.shapes == model.get_mamba_state_shape_from_config(config)
            assert spec.dtypes == model.get_mamba_state_dtype_from_config(config)
            self.builder = self.mixer.get_attn_backend().get_builder_cls()(spec, [NAME], config, torch.device("cpu"))
        self._copy_specs, self._free = model.get_mamba_state_copy_func(), list(range(PAGES - 1, 0, -1))
        self.memory = torch.full((PAGES, spec.page_size_bytes + 256), 255, dtype=torch.uint8)
        bind(self.mixer, spec, self.memory)

    def admit(self, shared=()):
        """A request, which may start with the blocks of another's prefix."""
        count = (MAX_LENGTH // BLOCK if self.caches else 1) + self.drafts - len(shared)
        return Request([*shared, *(self._free.pop() for _ in range(count))], BLOCK * len(shared))

    def preempt(self, request):
        self._free += request.blocks

    def _copy(self, request, source, target, accepted):
        for state, describe in zip(self.mixer.kv_cache, self._copy_specs, strict=True):
            spec = describe(state, request.blocks, source, accepted)
            ctypes.memmove(
                state[request.blocks[target]].data_ptr(), spec.start_addr, spec.num_elements * state.itemsize
            )

    def accept(self, request, count, rejected):
        """After a decode of `count` tokens. With prefix caching, a block that they filled keeps its state."""
        first, request.length, request.accepted = (
            request.length - count + 1,
            request.length - rejected,
            count - rejected,
        )
        end = request.length // BLOCK * BLOCK
        if self.caches and end >= first:
            self._copy(request, request.column, end // BLOCK - 1, end - first + 1)
            if request.column == end // BLOCK - 1:
                request.accepted = 1

    def step(self, decodes, prefills, padding=0, checkpoints=None, accepts=True):
        """Each is a list of (request, hidden states). Returns their outputs. `padding` is a CUDA graph's rows."""
        rows = [*decodes, *prefills]
        for request, hidden in rows:
            column = (request.length + len(hidden) - 1) // BLOCK
            if self.caches and request.column not in (-1, column):
                self._copy(request, request.column, column, request.accepted)
                request.accepted = 1
            request.length, request.column = request.length + len(hidden), column

        def listed(values, filler):
            return torch.tensor([*values, *[filler] * padding], dtype=torch.int32)

        counts, seq_lens = listed([len(hidden) for _, hidden in rows], 0), listed([r.length for r, _ in rows], 0)
        blocks = listed([request.blocks for request, _ in rows], [0] * len(rows[0][0].blocks))
        is_prefilling, tokens = (
            listed([at >= len(decodes) for at in range(len(rows))], 0).bool(),
            int(counts.sum()) + padding,
        )
        more = {"mamba_prefill_checkpoints": checkpoints} if checkpoints else {}
        common = describe(counts, seq_lens, blocks, is_prefilling, tokens, **more)
        accepted = {"num_accepted_tokens": listed([r.accepted for r, _ in rows], 1)} if self.drafts and accepts else {}
        with set_forward_context({NAME: self.builder.build(0, common, **accepted)}, self.config):
            out = self.mixer(torch.cat([*(hidden for _, hidden in rows), rows[0][1].new_zeros(padding, HIDDEN)]))
        assert out.isfinite().all() and (self.memory[0] == 255).all() and (self.memory[:, -256:] == 255).all()
        return out[: tokens - padding].split(counts.tolist()[: len(rows)])
