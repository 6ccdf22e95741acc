"""Attention's mma.sync kernels where there is no GPU: the harness's checks on their source, compiled for the CPU."""

import pytest

from tests.support.routes_on_host import MARKS, assert_passes

pytestmark = MARKS
ROUTES = pytest.mark.parametrize(("dtype", "headdim"), [("bf16", 128), ("fp16", 64)])
PACKED = {"lengths": [[1, 1], [0, 0], [70, 76], [0, 4], [2, 0]], "packed": True, "margin": 3, "index": "int64"}


def forward(dtype, headdim):
    return [f"attention.forward.mma.{dtype}.d{headdim}", f"attention.combine.cuda.{dtype}"]


def backward(dtype, headdim):
    steps = (f"attention.{step}.mma.{dtype}.d{headdim}" for step in ("keys", "queries"))
    return [*steps, f"attention.totals.cuda.{dtype}", *forward(dtype, headdim)]


def sizes(dtype, headdim, **changes):
    return {"dtype": dtype, "backward": False, "lengths": [[70, 140]], "headdim": headdim - 24, "group": 3, **changes}


@ROUTES
def test_a_sequence_is_within_the_bounds_of_float64_and_has_the_bits_that_it_has_alone(k, dtype, headdim):
    variants = [PACKED, {"page": 3, "window": 40}, {"causal": False, "group": 1, "key_heads": 2, "margin": 5}]
    assert_passes(k, forward(dtype, headdim), "attention.arrangements", base=sizes(dtype, headdim), variants=variants)


def test_decode_has_the_bits_of_a_prefill_that_joins_its_own_pieces(k):
    base = sizes("fp16", 64, lengths=[[80, 2080]], group=2)
    options = {"steps": [47, 48, 79], "cuts": [], "pages": [16]}
    assert_passes(k, forward("fp16", 64), "attention.decode", base=base, variants=[{}], **options)


def test_what_a_query_does_not_see_changes_no_bit(k):
    base = sizes("bf16", 128, lengths=[[36, 1050]], window=12, group=1)
    assert_passes(k, forward("bf16", 128), "attention.unseen", base=base, key=1022)


@ROUTES
def test_the_gradients_are_within_the_bounds_of_float64(k, dtype, headdim):
    variants = [
        {**PACKED, "group": 1},
        {"lengths": [[140, 131]], "window": 70, "group": 1},
        {"lengths": [[9, 20]], "group": 6},
    ]
    base = sizes(dtype, headdim, backward=True)
    assert_passes(k, backward(dtype, headdim), "attention_backward.shapes", base=base, variants=variants)
