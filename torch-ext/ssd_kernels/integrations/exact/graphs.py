"""Replays decoding steps as CUDA graphs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch

from ...runtime.torch_compat import tree_map_only

Inputs = dict[str, torch.Tensor]
Step = Callable[[Inputs, bool], Any]  # it is told whether it is being captured


def run(graphs: dict[Hashable, Any], key: Hashable, step: Step, inputs: Inputs, weights: Iterable[torch.Tensor]) -> Any:
    """`step(inputs)`. Its first call with a key is eager, which loads its kernels, and its second is captured."""
    if key not in graphs:
        graphs[key] = None
        return step(inputs, False)
    if graphs[key] is None:
        graphs[key] = _Graph(step, inputs, weights, next(filter(None, graphs.values()), None))
    return graphs[key].replay(inputs)


class _Graph:
    _graph: Any

    def __init__(self, step: Step, inputs: Inputs, weights: Iterable[torch.Tensor], sibling: _Graph | None) -> None:
        self._weights = [
            weight.detach() for weight in weights
        ]  # it reads their memory, even if the model lets go of it
        with torch.inference_mode(False):
            self._inputs = {name: torch.empty_like(tensor) for name, tensor in inputs.items()}
        # Siblings never overlap, and their results are copied at once, so they can share their workspaces.
        pool, device = None if sibling is None else sibling._graph.pool(), next(iter(inputs.values())).device
        self._graph, self._results = capture(lambda: step(self._inputs, True), device, pool)

    def replay(self, inputs: Inputs) -> Any:
        for name, tensor in inputs.items():
            self._inputs[name].copy_(tensor)
        self._graph.replay()
        return tree_map_only(torch.Tensor, torch.clone, self._results)


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def capture(call: Callable[[], Any], device: torch.device, pool: Any) -> tuple[Any, Any]:
    """`torch.cuda.graph` would also collect garbage and empty the allocator, which takes as long as many steps."""
    graph, stream = torch.cuda.CUDAGraph(), _side_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.device(device), torch.cuda.stream(stream):
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            results = call()
        finally:
            graph.capture_end()
    torch.cuda.current_stream(device).wait_stream(stream)
    return graph, results


@functools.cache
def _side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)
