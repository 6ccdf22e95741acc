"""The paged functions' rows of the route table, and the constants that host and kernels agree on."""

from __future__ import annotations

from ..runtime.abi import Arg, args, attributes, flag_layout, items
from ..runtime.route import DTYPES, Route, TritonSource
from ..runtime.targets import EVERYWHERE, NVIDIA

CONV, DECODE = "paged_conv.pieces", "paged_decode.pieces"
PLAN, MOVE = "paged_prefill.plan", "paged_prefill.move"

MAX_DSTATE = 256

# `lists` holds how many int32 make an integer of each list, at these positions. COUNT is `accepted`, `seq_lens` or the
# checkpoints' positions, and TARGET is `destinations` or the checkpoints' slots.
OFFSET_WORDS, SLOT_WORDS, COUNT_WORDS, TARGET_WORDS, IS_CIRCULAR = flag_layout(4, 1)

_PIECES = attributes(
    "pieces",
    *args("offsets slots counts targets", "*i32"),
    *args("slots_row slots_column", "i64"),
    *args("lists sequences tokens pool padding", "i32"),
)
_TARGETS = attributes("pieces", *args("targets_row targets_column", "i64"), Arg("target_columns", "i32"))
_HAS_STATE = Arg("has_state", "*i8")


def _strides(tensor: str, axes: str, type: str, multiple_of: int = 1, first: int = 0) -> tuple[Arg, ...]:
    named = enumerate(axes.split(), first)
    return tuple(Arg(f"{tensor}_{axis}", type, multiple_of, f"strides[{tensor!r}][{at}]") for at, axis in named)


def _conv(dtype: str | None, single: bool = False) -> Route:
    """With a dtype, it takes a model's usual layer: width 4, all in that dtype, and channels in aligned vectors."""
    kernel = "conv_token" if single else "conv"
    vector, tensor = (4, f"*{dtype}") if dtype else (1, "*i16")
    views: tuple[Arg, ...] = ()
    for name in ("x", "state"):
        strides = *args(f"{name}_row {name}_token", "i64", vector), Arg(f"{name}_channel", "i64")
        views += items(name, Arg(name, tensor, 8 if dtype else 1), *strides)
    filter = Arg("weight", "*i64", 16) if dtype else Arg("weight", "*i16"), Arg("bias", "*i16", 16 if dtype else 1)
    constants = {"WIDTH": 4 if dtype else 8, "CHANNELS": 512 if dtype else 256, "USUAL": bool(dtype)}
    if single:
        constants["DEPENDENT"] = False
    return Route(
        name=f"paged.conv.{'token' if single else 'pieces'}.{dtype or 'wide'}",
        slots=(CONV,),
        admits={"dtype": dtype, "usual": True, **({"single": True} if single else {})} if dtype else {},
        source=TritonSource("paged.conv_kernel", f"ssd_paged_{kernel}", constants, dependent=single),
        args=(
            *views,
            Arg("out", tensor, 8 if dtype else 1),
            _HAS_STATE,
            *_PIECES,
            *attributes("filter", *filter, Arg("dim", "i32", vector), *args("width flags", "i32")),
            *args("state_len head", "i32"),
        ),
        targets=EVERYWHERE,
        tile={"channels": constants["CHANNELS"]},
        max_registers=128,
    )


def _decode(dtype: str | None, single: bool = False) -> Route:
    """With a dtype, it takes a state, B and C that lie in vectors, and an A that is constant along the states."""
    vector = 8 if dtype in ("bf16", "fp16") else 4
    address, stride = (16, vector) if dtype else (1, 1)
    lanes, rows = (64, 8) if single else (128, 4)
    constants = {"LANES": lanes, "ROWS": rows, "VECTOR": vector, "STRIDED": not dtype, "SINGLE": single}
    constants["DEPENDENT"] = False

    def strides(name: str, outer: str, axes: str, multiple_of: int = 1) -> tuple[Arg, ...]:
        first = _strides(name, outer, "i64", multiple_of)
        return *first, *_strides(name, axes, "i32", multiple_of, len(first))

    return Route(
        name=f"paged.decode.{'token' if single else 'pieces'}.{dtype or 'strided'}",
        slots=(DECODE,),
        admits={"dtype": dtype, "vectors": True, **({"single": True} if single else {})} if dtype else {},
        source=TritonSource("paged.decode_kernel", "ssd_paged_decode", constants, lanes // 32, dependent=single),
        args=(
            Arg("state", f"*{dtype or 'i16'}", address),
            *args("B C", "*i16", address),
            *args("x dt A D z bias out", "*i16"),
            Arg("seed", "*i64"),
            *_PIECES,
            *_TARGETS,
            *strides("state", "slot", "head channel", stride),
            *_strides("state", "entry", "i32", first=3),
            *(
                each
                for name in "BC"
                for each in (*strides(name, "token", "group", stride), *_strides(name, "entry", "i32", first=2))
            ),
            *(each for name in ("x", "dt", "z", "out") for each in strides(name, "token", "head channel")),
            *strides("A", "", "head channel entry"),
            *(each for name in ("D", "bias") for each in strides(name, "", "head channel")),
            *strides("seed", "row", ""),
            Arg("group_factor", "i64"),
            Arg("dstate", "i32", stride),
            *args("dim slot_columns team_bits flags early ahead", "i32"),
        ),
        targets=NVIDIA if single else EVERYWHERE,
        tile={"lanes": lanes, "rows": rows, "vector": vector},
        max_registers=128 if dtype else 256,
        max_local_bytes=0 if single else 16,  # on sm_80, ptxas would rather spill than take a 129th register
    )


def _prefill(slot: str, tile: int, *arguments: Arg) -> Route:
    step = slot.partition(".")[2]
    source = TritonSource("paged.prefill_kernels", f"ssd_prefill_{step}", {"TILE": tile})
    return Route(f"paged.{step}", (slot,), {}, source, arguments, EVERYWHERE, tile={"elements": tile}, max_registers=96)


ROUTES = (
    *(_conv(dtype, single=True) for dtype in ("bf16", "fp16")),
    *(_conv(dtype) for dtype in ("bf16", "fp16", None)),
    *(_decode(dtype, single=True) for dtype in DTYPES),
    *(_decode(dtype) for dtype in (*DTYPES, None)),
    _prefill(
        PLAN,
        1024,
        *args("spans moves out", "*i32"),
        _HAS_STATE,
        *_PIECES,
        *_TARGETS,
        *args("token_words staged", "i32"),
    ),
    _prefill(
        MOVE,
        1024,
        Arg("state", "*i16"),
        Arg("work", "*fp32"),
        Arg("slots", "*i32"),
        Arg("state_slot", "i64"),
        *args("size code stores", "i32"),
    ),
)
