"""The backend itself. It rewrites a graph before autograd traces it, so a fused product has `gemm`'s gradients."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch.fx import GraphModule, Node

from ...gemm.validation import check_precision
from ...runtime.torch_compat import copy_example, find_backend
from .epilogue import follow, steps_of
from .nodes import PRODUCTS, Declined, kind_of, place_of
from .products import multiply, product_at, why_complete


class Record(NamedTuple):
    """Of one product. `reason` says why it is not `served`, or else why no more was `folded`, or is empty."""

    node: str
    place: str
    served: bool
    folded: tuple[str, ...]
    reason: str

    def __str__(self) -> str:
        outcome = f"folded {', '.join(self.folded) or 'nothing'}" if self.served else "left to torch"
        return f"{self.node} at {self.place or 'an unknown line'}: {outcome}" + f"; {self.reason}" * bool(self.reason)


class Fusion:
    """A backend for `torch.compile`. It runs a model's matrix products on `gemm`, with what follows them as epilogues.

    precision:  for float32 products, as in `gemm`.
    then:       the backend that compiles the rest, by name or as a function. It must drop unused results, as
                "inductor" and "aot_eager" do. It is given `torch.compile`'s `mode` and `options`.

    `records` has an entry for each product of each graph that was compiled, and `print` shows them.
    """

    def __init__(self, *, precision: str = "exact", then: str | Callable[..., Any] = "inductor") -> None:
        check_precision(precision)
        if then == "eager" or not (isinstance(then, str) or callable(then)):
            raise ValueError(f'then is {then!r}, but must be a backend that drops unused results, such as "inductor"')
        self.records: list[Record] = []
        self._precision, self._then = precision, then

    def __call__(self, module: GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Any:
        # Checkpointed regions and the branches of torch.cond are graphs of their own.
        graphs = [each for each in module.modules() if isinstance(each, GraphModule)]
        records = [record for graph in graphs for record in _fuse(graph, self._precision)]
        compiled = find_backend(self._then, settings)(module, example_inputs)
        self.records += records  # not sooner, since a backend may make torch capture the graph again
        for record in records:
            if not record.served:
                warnings.warn(f"{record}. Its bits may depend on the batch.", stacklevel=2)
        return compiled

    def __str__(self) -> str:
        return "\n".join(map(str, self.records)) or "no product has been compiled"


def _fuse(module: GraphModule, precision: str) -> Iterator[Record]:
    for node in [node for node in module.graph.nodes if kind_of(node) in PRODUCTS]:
        try:
            kept = why_complete(node)
            yield Record(node.name, place_of(node), True, (), kept) if kept else _replace(node, precision)
        except Declined as reason:
            yield Record(node.name, place_of(node), False, (), str(reason))
    module.recompile()


def _replace(node: Node, precision: str) -> Record:
    """The old nodes stay, to give the result's shape and strides. The next backend drops them."""
    product, last, stop = follow(node, product_at(node, precision))
    with node.graph.inserting_after(last):
        fused = node.graph.call_function(multiply, (last,), product._asdict())
    copy_example(last, fused)
    last.replace_all_uses_with(fused, lambda user: user is not fused)
    names = {"activation": str(product.activation), "residual": f"residual ({product.residual_op})"}
    return Record(node.name, place_of(node), True, tuple(names.get(step, step) for step in steps_of(product)), stop)
