"""The members that a base model and its language-model head get."""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ...runtime.gradients import refuse_backward
from ...runtime.tensors import check_tensor
from ...runtime.torch_compat import tree_map_only
from ...stream.cache import MAX_WINDOW
from ..packing import OFFSETS
from . import fp8, graphs
from .batch import KEYWORD, Batch
from .cache import Contents, ExactCache, adopted
from .memory import Memory
from .modules import may_defer

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # transformers has had all three
_MARKS = ("seq_idx", "position_ids", *OFFSETS)
_NO_GRADIENT = "a pass of an exact model that fills a cache has no gradient; call the model with use_cache=False"

# With graphs, a model keeps its last memory, the graphs of which serve the next cache: (memory, its key, its owner).
_last: weakref.WeakKeyDictionary[nn.Module, tuple[Memory, Any, Any]] = weakref.WeakKeyDictionary()


class _Marked(NamedTuple):
    """Stands for `attention_mask`, to carry keywords through a head that would drop them."""

    mask: torch.Tensor | None
    keywords: dict[str, Any]


def release(model: nn.Module) -> None:
    _last.pop(model, None)


def base_members(cls: Any, uses_graphs: bool) -> dict[str, Any]:
    stock, names = cls.forward, _parameters(cls.forward)

    @functools.wraps(stock)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs.update(zip(names, args))
        return _Pass(self, stock, names, kwargs).run(uses_graphs)

    def train(self: Any, mode: bool = True) -> Any:
        if mode:
            release(self)
        return cls.train(self, mode)

    def _apply(self: Any, *args: Any, **kwargs: Any) -> Any:
        release(self)
        return cls._apply(self, *args, **kwargs)

    return {"forward": forward, "train": train, "_apply": _apply}


class _Pass:
    """One call of a base model."""

    def __init__(self, model: Any, stock: Any, names: list[str], given: dict[str, Any]) -> None:
        self.model, self.stock, self.given, self.cache_name = model, stock, given, _cache_name(names)
        mask = given.get("attention_mask")
        if isinstance(mask, _Marked):
            given.update(mask.keywords, attention_mask=mask.mask)
        _check_attention(model.config, given)
        self.inputs = {name: given[name] for name in ("input_ids", "inputs_embeds") if given.get(name) is not None}
        if len(self.inputs) != 1:
            raise ValueError("the model needs either input_ids or inputs_embeds")
        ((name, tokens),) = self.inputs.items()
        check_tensor(name, tokens)
        if tokens.dim() != (2 if name == "input_ids" else 3) or not tokens.numel():
            raise ValueError(f"{name} has shape {tuple(tokens.shape)}, but must hold a (batch, length) of tokens")
        device = model.get_input_embeddings().weight.device
        self.inputs[name], self.batch = tokens.to(device), Batch(tokens.shape[0], tokens.shape[1], device)
        self.cache: Any = next((adopted(given[name]) for name in _CACHE_NAMES if given.get(name) is not None), None)
        self.wanted = {name: value for name, value in given.items() if name.startswith("output_")}

    def run(self, uses_graphs: bool) -> Any:
        model, batch, given = self.model, self.batch, self.given
        self._arrange()
        trains = torch.is_grad_enabled() and next(self._trained(), None) is not None
        fills = self._choose_cache(trains)
        if not fills:
            kind, fields = self._layers(batch, self.inputs)
        else:
            with torch.no_grad():
                kind, fields = self._continue(self.cache.contents, uses_graphs)
            if trains:
                hidden = fields["last_hidden_state"].clone()
                fields["last_hidden_state"] = refuse_backward(hidden, _NO_GRADIENT, [next(self._trained())])
        output = kind(**fields, **{self.cache_name: self.cache})
        as_dict = given.get("return_dict")
        return output if (model.config.return_dict if as_dict is None else as_dict) else output.to_tuple()

    def _arrange(self) -> None:
        batch, positions = self.batch, self.given.get("position_ids")
        if positions is not None:
            check_tensor("position_ids", positions)
            if positions.shape not in ((1, batch.length), (batch.rows, batch.length)):
                raise ValueError(f"position_ids has shape {tuple(positions.shape)}, but must be (batch or 1, length)")
            if getattr(self.model, "rotary_emb", None) is not None:
                self.inputs["position_ids"] = positions.to(batch.device).expand(batch.rows, -1)
        batch.arrange(self.given.get("attention_mask"), self.given, continues=self.cache is not None)

    def _trained(self) -> Iterator[torch.Tensor]:
        return (each for each in itertools.chain(self.inputs.values(), self.model.parameters()) if each.requires_grad)

    def _choose_cache(self, trains: bool) -> bool:
        """Whether the pass fills one. If it cannot, it returns one that says why, since None would start afresh."""
        asked, packed = self.given.get("use_cache"), self.batch.is_packed
        if self.cache is not None:
            if packed:
                raise ValueError("a row holds several sequences, so it cannot continue a cache; pad the batch instead")
            return True
        if not (self.model.config.use_cache if asked is None else asked):
            return False
        if packed:
            self.cache = ExactCache("its pass had packed sequences")
        elif trains and (self.model.training or not asked):
            self.cache = ExactCache("its pass recorded gradients; use torch.no_grad()")
        else:
            self.cache = ExactCache()
        return self.cache.contents.refusal is None

    def _continue(self, contents: Contents, uses_graphs: bool) -> tuple[type, dict[str, Any]]:
        batch = self.batch
        contents.check()
        if contents.memory is None:
            contents.memory = self._memory(contents, uses_graphs)
        memory = batch.memory = contents.memory
        if (memory.rows, memory.device) != (batch.rows, batch.device):
            raise ValueError(
                f"the cache has {memory.rows} rows on {memory.device}, but the batch has {batch.rows} on {batch.device}"
            )
        is_step = contents.length and batch.kept is None and batch.length <= memory.window + 1
        memory.reserve(contents.length + batch.length)
        with contents.changing(), fp8.filling(memory):
            results = self._replayed(memory) if uses_graphs and is_step else self._layers(batch, self.inputs)
            contents.advance(batch.rows, batch.length, batch.present)
        return results

    def _memory(self, contents: Contents, uses_graphs: bool) -> Memory:
        sizes = self.batch.rows, contents.window, self.batch.device
        if not uses_graphs:
            return Memory(*sizes)
        key = sizes, _autocast(sizes[2]), [(each.data_ptr(), each.dtype) for each in self._weights()]
        last = _last.pop(self.model, None)
        memory = last[0] if last is not None and last[1] == key and last[2]() is None else Memory(*sizes)
        memory.reset()
        _last[self.model] = memory, key, weakref.ref(contents)
        return memory

    def _weights(self) -> Iterator[torch.Tensor]:
        yield from self.model.parameters()
        yield from self.model.buffers()

    def _replayed(self, memory: Memory) -> Any:
        batch = self.batch
        if not graphs.can_capture(batch.device):
            warnings.warn(f"graphs=True needs a GPU, so this model on {batch.device} decodes eagerly", stacklevel=2)
            return self._layers(batch, self.inputs)

        def step(inputs: graphs.Inputs, is_captured: bool) -> Any:
            own = Batch(batch.rows, batch.length, batch.device)
            own.memory, own.present, own.is_captured = memory, inputs.get("present"), is_captured
            return self._layers(own, inputs)

        inputs = self.inputs if batch.present is None else {**self.inputs, "present": batch.present}
        key = id(self.model), batch.length, *inputs, repr(self.wanted), _autocast(batch.device)
        return graphs.run(memory.graphs, key, step, inputs, self._weights())

    def _layers(self, batch: Batch, inputs: graphs.Inputs) -> tuple[type, dict[str, Any]]:
        """transformers' own pass, told of no mask and no cache. Returns the class and the fields of its output."""
        model = self.model
        arguments: dict[str, Any] = {name: batch.gathered(each) for name, each in inputs.items() if name != "present"}
        if getattr(model, "rotary_emb", None) is not None and "position_ids" not in arguments:
            arguments["position_ids"] = batch.positions
        if model.config.model_type == "mamba2":
            shown = self.wanted.get("output_hidden_states") or model.config.output_hidden_states
            checkpoints = model.training and model.gradient_checkpointing
            batch.defers_residuals = not (shown or checkpoints) and may_defer(model.layers)
        else:
            arguments["attention_mask"] = {"full_attention": None, "linear_attention": None}
        output = self.stock(model, **arguments, **self.wanted, use_cache=False, return_dict=True, **{KEYWORD: batch})
        batch.finish()
        return type(output), tree_map_only(torch.Tensor, batch.scattered, dict(output))


def _check_attention(config: Any, given: dict[str, Any]) -> None:
    """Refuses the options of transformers' own attention that ours would ignore."""
    if config.model_type == "mamba2":
        return
    is_causal, shows_weights = given.get("is_causal"), given.get("output_attentions")
    if not (getattr(config, "is_causal", True) if is_causal is None else is_causal):
        raise ValueError("is_causal is false, but an exact model's attention is causal")
    if config.output_attentions if shows_weights is None else shows_weights:
        raise ValueError("output_attentions is set, but an exact model never forms the weights of its attention")


def head_members(cls: Any, look_over: Callable[[nn.Module], None]) -> dict[str, Any]:
    """`generate` gets an ExactCache, after `look_over(model)`.

    transformers 5.17's Mamba2 calls its cache `cache_params`, though chunked prefill and prompt lookup know only
    `past_key_values`. It also drops packing keywords, and the mask of every chunk but the first. These mend that.
    """
    stock, names = cls.forward, _parameters(cls.forward)
    own_name = _cache_name(names)
    generating_name = "past_key_values" if own_name == "cache_params" else own_name

    def _prepare_cache_for_generation(self: Any, config: Any, keywords: Any, mode: Any, *_: Any, **__: Any) -> None:
        if config.cache_implementation not in (None, "dynamic"):
            raise ValueError(
                f"cache_implementation is {config.cache_implementation!r}, but an exact model has a cache of its own; "
                "leave it unset, and switch with graphs=True for speed"
            )
        if (config.prompt_lookup_num_tokens or 0) > MAX_WINDOW:
            raise ValueError(f"prompt_lookup_num_tokens is {config.prompt_lookup_num_tokens}, above {MAX_WINDOW}")
        look_over(self)
        given = [adopted(keywords.pop(name)) for name in _CACHE_NAMES if keywords.get(name) is not None]
        if given:
            keywords[generating_name] = given[0]  # only under this name does `generate` skip the tokens that it holds
            if given[0].get_seq_length():
                _check_continuation(config, mode)
        elif config.use_cache is not False:
            keywords[generating_name] = ExactCache()
            if config.is_assistant:
                keywords[generating_name].activate_past_recording()

    @functools.wraps(cls.prepare_inputs_for_generation)
    def prepare_inputs_for_generation(self: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = cls.prepare_inputs_for_generation(self, *args, **kwargs)
        inputs["attention_mask"] = kwargs.get("attention_mask")
        return inputs

    @functools.wraps(stock)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs.update(zip(names, args))
        marks = {name: kwargs.pop(name) for name in _MARKS if name in kwargs}
        kwargs["attention_mask"] = _Marked(kwargs.get("attention_mask"), marks)
        cache = kwargs.pop(generating_name, None)
        output = stock(self, **kwargs if cache is None else {**kwargs, own_name: cache})
        if cache is not None and not isinstance(output, tuple):
            output[generating_name] = cache
        return output

    def _validate_model_kwargs(self: Any, keywords: dict[str, Any]) -> None:
        cls._validate_model_kwargs(self, {name: each for name, each in keywords.items() if name != generating_name})

    members = {"_prepare_cache_for_generation": _prepare_cache_for_generation, "_is_stateful": False}
    if own_name == "cache_params":
        members.update(forward=forward, _validate_model_kwargs=_validate_model_kwargs)
    if cls.config_class.model_type == "mamba2":
        members["prepare_inputs_for_generation"] = prepare_inputs_for_generation
    return members


def _check_continuation(config: Any, mode: Any) -> None:
    """In these modes `generate` feeds a filled cache the tokens that it already holds, which nothing can tell."""
    release = tuple(map(int, sys.modules["transformers"].__version__.split(".")[:2]))
    if mode == "assisted_generation":
        cause = "prompt lookup or an assistant"
    elif config.prefill_chunk_size is not None and release < (5, 27):
        cause = "prefill_chunk_size before 5.27"
    else:
        return
    raise ValueError(f"transformers cannot continue a filled cache with {cause}; pass all the tokens and no cache")


def _parameters(forward: Any) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


def _cache_name(names: list[str]) -> str:
    return next(name for name in _CACHE_NAMES if name in names)


def _autocast(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
