"""The row-wise functions' rows of the route table, and the constants that host and kernels agree on."""

from __future__ import annotations

from collections.abc import Iterator

from ..runtime.abi import FIRST_PROGRAM, Arg, args, flag_layout, strided
from ..runtime.route import DTYPES, Route, TritonSource
from ..runtime.targets import EVERYWHERE

# A kernel is told an activation, or a kind of reduction, by its place here.
ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid")
KINDS = ("sum", "softmax", "log_softmax", "token_logprobs")

# `flags` holds the dtype code of each tensor that is read in whichever dtype it has, at these positions.
X_DTYPE, OUT_DTYPE, WEIGHTS_DTYPE = flag_layout(3, 0)

VECTOR = 8  # elements in one access to an aligned matrix
MAX_NARROW = 512  # the widest row that shares a reduction's program with others

_STEPS = (("rowwise", "forward"), ("rowwise_backward", "backward"))


def _aligned(names: str, type: str) -> tuple[Arg, ...]:
    """Four elements fit 16 bytes in every dtype, so a tensor of any is spread over the threads alike."""
    vector = 4 if type == "*i16" else VECTOR
    return tuple(argument for name in names.split() for argument in strided(name, type, "row", 16, vector))


def _route(
    slot: str, suffix: str, admits: dict[str, str], tile: dict[str, int], warps: int, arguments: tuple[Arg, ...]
) -> Route:
    operation, _, function = slot.partition(".")
    kernel = f"{function}_{dict(_STEPS)[operation]}"
    constants = {name.upper(): size for name, size in tile.items()}
    return Route(
        name=f"rowwise.{kernel}{suffix}",
        slots=(slot,),
        admits=admits,
        source=TritonSource(f"rowwise.{function}_kernels", kernel, constants, warps=warps),
        args=(*arguments, FIRST_PROGRAM),
        targets=EVERYWHERE,
        tile=tile,
        max_registers=168,
    )


def _activations() -> Iterator[Route]:
    sizes = Arg("rows", "i64"), Arg("pitch", "i32", VECTOR), Arg("activation", "i32")
    for operation, matrices in (("rowwise", "gate value out"), ("rowwise_backward", "gate value dy d_gate d_value")):
        for dtype in DTYPES:
            arguments = (*_aligned(matrices, f"*{dtype}"), *sizes)
            tile = {"rows": 4, "columns": 256}
            yield _route(f"{operation}.activation", f".{dtype}", {"dtype": dtype}, tile, 4, arguments)


def _reductions() -> Iterator[Route]:
    """The width alone picks the tile, which fixes the order of a row's sums. Rows need no alignment."""
    shared = (
        *(Arg("tokens", "*i32"), Arg("out", "*i16"), Arg("rows", "i64"), Arg("scale", "fp32")),
        *args("width kind words flags", "i32"),
    )
    tiles = (("narrow", {"rows": 4, "columns": 128}, 4), ("wide", {"rows": 1, "columns": 2048}, 8))
    for operation, matrices in (("rowwise", "x"), ("rowwise_backward", "x dy")):
        inputs = tuple(argument for name in matrices.split() for argument in strided(name, "*i16", "row"))
        for span, tile, warps in tiles:
            yield _route(f"{operation}.reduction", f".{span}", {"span": span}, tile, warps, (*inputs, *shared))


def _combinations() -> Iterator[Route]:
    sizes = Arg("pitch", "i32", VECTOR), *args("ranks flags", "i32")
    choices = Arg("rows", "*i32"), Arg("weights", "*i16"), Arg("count", "i64"), Arg("words", "i32")
    uses = *args("order starts", "*i64"), *args("weights d_weights", "*i16")
    for operation, arguments in (
        ("rowwise", (*_aligned("outputs out", "*i16"), *choices)),
        ("rowwise_backward", (*_aligned("outputs dy d_outputs", "*i16"), *uses)),
    ):
        yield _route(f"{operation}.combination", "", {}, {"columns": 1024}, 4, (*arguments, *sizes))


ROUTES = (*_activations(), *_reductions(), *_combinations())
