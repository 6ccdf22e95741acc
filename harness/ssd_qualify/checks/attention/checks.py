"""The checks that only attention has."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch

from ..cases import Params
from ..draws import integers
from ..subject import pick
from ..trial import Trial
from . import oracle
from .subject import INDICES, Attention


def arrangements(trial: Trial, call: Attention) -> None:
    """A padded, packed or paged sequence has the bits that it has alone, whatever the unused tokens hold."""
    shares = call.sequences(call.verified())
    for number, (tokens, share) in enumerate(zip(call.sequences(call.tensors), shares, strict=True)):
        alone = call.alone(tokens).guarded(note=f"(sequence {number} of {call})")
        trial.expect_same("differs from that of the sequence alone", share, pick(alone, alone, 0))


def _in_pieces(trial: Trial, call: Attention, whole: torch.Tensor, spans: Sequence[Sequence[int]], page: int) -> None:
    """One paged call, in which each span of the queries is a sequence. All share the pages of `call`'s one sequence."""
    (queries, keys), given = call.spec.lengths[0], call.tensors
    rows = integers([row for span in spans for row in range(*span)], "int64", trial.device)
    tensors, count = {"q": given["q"][:, rows]}, -(-keys // page)
    for name in "kv":
        padded = torch.nn.functional.pad(given[name][0], (0, 0, 0, 0, 0, -keys % page), value=torch.nan)
        tensors[name] = padded.unflatten(0, (count, page)).flip(0)
    indices: Params = {
        "block_table": [list(range(count))[::-1]] * len(spans),
        "key_ends": [keys - queries + end for _, end in spans],
        "cu_seqlens": [sum(end - start for start, end in spans[:at]) for at in range(len(spans) + 1)],
    }
    tensors |= {name: integers(values, "int32", trial.device) for name, values in indices.items()}
    got = replace(call, tensors=tensors).run(note=f"with the queries {spans} and pages of {page}")
    trial.expect_same("differs from that of one prefill", got, {"out": whole[:, rows]})


def decode(trial: Trial, call: Attention, steps: Sequence[int], cuts: Sequence[int], pages: Sequence[int]) -> None:
    """Decode steps and the chunks of a prefill have the bits of one prefill, with any size of page."""
    whole = call.run()["out"]
    _in_pieces(trial, call, whole, [[step, step + 1] for step in steps], pages[0])
    for page in pages[1:]:
        _in_pieces(trial, call, whole, list(itertools.pairwise(cuts)), page)


def unseen(trial: Trial, call: Attention, key: int) -> None:
    """An Inf, a NaN or a huge number in a key or value changes no bit of the queries that do not see it.

    Those that see an Inf or NaN value give NaN, with the same bits in prefill and decode.
    """
    (queries, keys), clean = call.spec.lengths[0], call.run()["out"]
    sees = oracle.seen(queries, keys, call.spec.settings, trial.device)[None, :, key, None, None]
    for name, value in (("v", torch.inf), ("v", torch.nan), ("v", torch.finfo(clean.dtype).max), ("k", torch.nan)):
        spoiled = call.changed(**{name: call.tensors[name].clone()})
        spoiled.tensors[name][0, key, :, -1] = value
        out = spoiled.run(note=f"with {value} in {name}")["out"]
        trial.expect_same("depends on what it does not see", {"out": torch.where(sees, clean, out)}, {"out": clean})
        if value != torch.finfo(clean.dtype).max:
            trial.expect_none(sees[..., 0] & ~out[..., -1].isnan(), "out hides an Inf or NaN")
        step = key - keys + queries
        _in_pieces(trial, spoiled, out, [[at, at + 1] for at in (step - 1, step, step + 3, queries - 1)], 16)


def indices(trial: Trial, call: Attention) -> None:
    """Offsets, lengths and pages that lie outside their tensors count as the nearest that lie inside."""
    given, far = call.tensors, torch.iinfo(getattr(torch, call.spec.index)).max
    capacity = given["k"].shape[1] * (given["block_table"].shape[1] if call.spec.page else 1)
    limits = dict.fromkeys(INDICES, capacity) | {"cu_seqlens": given["q"].shape[1], "block_table": len(given["k"]) - 1}
    wild = {name: given[name].clone() for name in INDICES if name in given}
    for tensor in wild.values():
        tensor.view(-1)[0], tensor.view(-1)[-1] = -far, far
    tame = {name: tensor.clamp(0, limits[name]) for name, tensor in wild.items()}
    trial.expect_same("differs from that of clamped indices", call.changed(**wild).run(), call.changed(**tame).run())
