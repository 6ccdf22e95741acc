"""A call of attention that cannot be served is refused by name."""

import pytest
import torch


def ones(*shape, **options):
    return torch.ones(shape, **options)


def integers(*values):
    return torch.tensor(values)


def far(*shape):
    return torch.ones(()).expand(shape)


PAGED = {"block_table": integers([0]), "key_ends": integers(3)}
REFUSALS = [
    ({"q": ones(3, 4, 8)}, r"q has shape \(3, 4, 8\)"),
    ({"q": ones(1, 3, 4, 257)}, "q has a headdim of 257"),
    ({"q": ones(1, 3, 5, 8)}, "k has 2 heads, but that must divide q's 5"),
    ({"k": ones(1, 3, 2, 8, dtype=torch.bfloat16)}, "k is torch.bfloat16, but must have q's dtype"),
    ({"k": ones(1, 3, 2, 4)}, "k has shape"),
    ({"v": ones(1, 4, 2, 8)}, "v has shape"),
    ({"q": ones(2, 3, 4, 8)}, "k has a batch of 1"),
    *(({"scale": scale}, "scale is") for scale in (0, -1.0, float("nan"), float("inf"), "1")),
    ({"window": 0}, "window is 0"),
    ({"key_ends": ones(1)}, "key_ends is torch.float32"),
    ({"key_starts": integers(0, 0)}, "key_starts has shape"),
    ({"cu_seqlens": integers(0)}, "cu_seqlens has 1 entries"),
    ({"cu_seqlens": integers(0, 3), "q": ones(2, 3, 4, 8)}, "q has a batch of 2"),
    ({"cu_seqlens": integers(0, 2), "q": ones(1, 2, 4, 8)}, "k has 3 tokens and q has 2, so cu_seqlens_k"),
    ({"cu_seqlens": integers(0, 3), "key_ends": integers(3)}, "key_ends is given"),
    ({"cu_seqlens": integers(0, 3), "cu_seqlens_k": integers(0, 1, 3)}, "cu_seqlens_k has shape"),
    ({"cu_seqlens_k": integers(0, 3)}, "cu_seqlens_k is given"),
    ({"block_table": integers([0])}, "block_table is given, so key_ends"),
    ({**PAGED, "key_starts": integers(0)}, "block_table is given, so key_ends"),
    ({**PAGED, "block_table": integers([0], [0])}, "block_table has shape"),
    ({**PAGED, "k": ones(0, 3, 2, 8), "v": ones(0, 3, 2, 8)}, "k has shape .* must hold a page"),
    ({**PAGED, "q": ones(1, 3, 4, 8, requires_grad=True)}, "block_table is given and a tensor requires a gradient"),
    ({"out": ones(1, 3, 4, 8), "q": ones(1, 3, 4, 8, requires_grad=True)}, "out is given and a tensor requires"),
    ({"out": ones(1, 3, 4, 4)}, "out has shape"),
    ({"out": far(1, 3, 4, 8)}, "out has strides"),
    ({"k": far(1, 2**29 + 1, 2, 8), "v": far(1, 2**29 + 1, 2, 8)}, "k has room for 536870913 tokens"),
    ({"q": far(1, 2**29, 4, 8)}, r"q has \d+ vectors"),
]


@pytest.mark.parametrize(("changes", "message"), REFUSALS, ids=[message for _, message in REFUSALS])
def test_a_bad_call_is_refused(cpu, changes, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        cpu.attention(**{"q": ones(1, 3, 4, 8), "k": ones(1, 3, 2, 8), "v": ones(1, 3, 2, 8), **changes})
