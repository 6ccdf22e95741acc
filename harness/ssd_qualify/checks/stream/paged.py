"""The check of a `PagedStreamCache`, which an engine drives by lengths and by copying bytes."""

import random

import torch

from ..cases import Params
from ..draws import Draws
from ..formats import DTYPES
from ..memory import Guard
from ..paged.pool import PADDING, PER_TOKEN, Batch, cut, layer
from ..trial import Trial

_SLOTS, _GAP = 5, 48
_SHORT, _LONG = (1, 1, 2, 5, 16), (0, 17, 45, 63, 64, 130)


def pages(trial: Trial, base: Params, seed: str, turns: int) -> None:
    """In pages that are never cleared, seeded calls with restarts, dropped drafts and moves give one prefill's bits.

    A length that a slot cannot go on from gives NaN, and changes no byte.
    """
    sizes, dtype = [base.get("heads", 4), base["headdim"], base.get("groups", 2), base["dstate"]], DTYPES[base["dtype"]]
    trial.subject, window, guard = str(base), base.get("window", 8), Guard(trial)
    draws, draw, kind = Draws(seed, trial.device), random.Random(seed), trial.bundle.PagedStreamCache
    size = kind.page_bytes(*sizes, dtype=dtype, window=window)
    memory = guard.place(
        "pages", torch.full((_SLOTS, size + _GAP), 255, dtype=torch.uint8, device=trial.device), "dense", True
    )
    cache = kind(memory[:, 16 : 16 + size], *sizes, dtype=dtype, window=window, padding_slot=PADDING)
    first = layer(draws, 0, sizes, dtype, gated=True)
    slots = range(PADDING + 1, _SLOTS if turns > 3 else 2)
    histories, reach = dict.fromkeys(slots, first), dict.fromkeys(slots, 0)

    def length(slot: int) -> int:
        return len(histories[slot]["x"]) if slot in slots else 0

    def feed(
        counts: dict[int, int], packed: bool, excess: int = 0
    ) -> tuple[Batch, dict[str, torch.Tensor], torch.Tensor]:
        batch = Batch(trial, draw, counts, _SLOTS, packed, strays=turns > 3)
        new = layer(draws, batch.tokens, sizes, dtype, gated=True)
        inputs = {name: new[name] if name in PER_TOKEN else tensor for name, tensor in first.items()}
        given = cut(inputs, None) if packed else cut(inputs, slice(None), None)
        seq_lens = batch.listed([length(piece.slot) + piece.count + excess for piece in batch.pieces])
        out = torch.full_like(given["x"], torch.nan, memory_format=torch.contiguous_format)
        with trial.forced():
            cache.scan(
                **given, slots=batch.slots, seq_lens=seq_lens, cu_seqlens=batch.offsets, dt_softplus=True, out=out
            )
        return batch, inputs, out.flatten(0, 1)

    with guard.watching():
        for turn in range(turns):
            choices = ([62], [1], _SHORT, _SHORT + _LONG)[turn if turn < 2 else draw.randint(1, 3)]
            batch, inputs, out = feed({slot: draw.choice(choices) for slot in slots}, packed=choices != [1])
            parts = []
            for slot, tokens in batch.served():
                new = cut(inputs, tokens)
                whole = {n: torch.cat((t, new[n])) if n in PER_TOKEN else t for n, t in histories[slot].items()}
                scanned = trial.bundle.mamba_chunk_scan_combined(**cut(whole, None), chunk_size=256, dt_softplus=True)
                parts.append(scanned[0, length(slot) :])
                reach[slot] = max(len(whole["x"]), reach[slot] if length(slot) else 0)
                kept = draw.choice((len(whole["x"]), max(reach[slot] - window, 0))) * (draw.random() < 0.95)
                histories[slot] = cut(whole, slice(0, kept))
            batch.verify(out, parts)
            if draw.random() < 0.2:
                source, target = draw.choices(slots, k=2)
                memory[target], histories[target], reach[target] = (
                    memory[source].clone(),
                    histories[source],
                    reach[source],
                )

        before = memory.clone()
        for count in (1, 17)[: 1 + (turns > 3)]:
            batch, _, out = feed(dict.fromkeys(slots, count), packed=count > 1, excess=1000)
            for piece in batch.served():
                trial.expect_none(~out[piece.tokens].isnan(), "out is not NaN for a length that the slot never had")
        trial.expect_none(memory != before, "a refused piece changed its page")
    outside = torch.cat((memory[PADDING], memory[:, :16].flatten(), memory[:, 16 + size :].flatten()))
    trial.expect_none(outside != 255, "the padding slot, or a gap between pages, was written")
