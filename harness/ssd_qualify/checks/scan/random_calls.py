"""Random calls of the scan."""

from dataclasses import replace
from typing import Any

import torch
from torch.nn.functional import softplus

from ..formats import FLOATS
from ..public.call import Dice, OfSubject, Pairs
from ..subject import pick
from ..trial import Tensors
from .spec import ANY_DTYPE, Spec
from .subject import OF_TOKENS, Scan, draw


def scan_spec(dice: Dice) -> Spec:
    """What the scan and the fused layer share. A large call has a model's shape."""
    groups, widest = dice.choice(dice.sized((1, 2), (1, 2, 3), (1, 2, 8))), dice.base["dstate"]
    return Spec(
        dice.dtype,
        batch=dice.randint(*dice.sized((1, 2), (1, 3), (7, 9))),
        length=dice.extent(dice.sized(70, dice.choice((70, 300, 700)), 640)),
        heads=dice.sized(groups, groups * dice.randint(2, 4), 48),
        groups=groups,
        headdim=64 if dice.large else dice.extent(dice.sized(8, 136, 0)),
        dstate=widest if dice.anchor or dice.large else dice.extent(dice.sized(16, widest, 0)),
        D=dice.choice(("head", "channel", None)),
        bias=dice.flip(0.7),
        limit=dice.choice((None, None, (0.004, 0.05))),
        initial=dice.choice(("row", None)),
        final=dice.flip(0.7),
        index=dice.index(),
        chunk_size=dice.choice((64, 100, 256)),
    )


class RandomScan(OfSubject):
    spec: Spec
    replayed = True

    def draw(self, dice: Dice) -> None:
        spec, packing = scan_spec(dice), dice.choice((None, "seq_idx", "cu_seqlens"))
        changes: dict[str, Any] = {"z": dice.flip(), "softplus": dice.flip(0.7)}
        if packing == "seq_idx":
            changes["labels"] = [dice.runs(spec.length, (3, 0, -1)) for _ in range(spec.batch)]
        elif packing == "cu_seqlens":
            length, pieces = (spec.batch * spec.length, 24) if dice.large else (spec.length, dice.randint(1, 5))
            offsets = dice.offsets(length, pieces + 1)[dice.flip(0.2) :]  # tokens may precede the first offset
            initial = dice.choice(("row", "sequence", None))
            changes.update(batch=1, length=length, offsets=offsets, initial=initial, varlen=dice.flip(0.7))
        if dice.flip(0.2):
            changes["decay"] = "slow"
        elif not dice.large:  # there, or with slow decay, a sum over all tokens may not fit in fp16
            changes["dtypes"] = {name: dice.choice(FLOATS) for name in ANY_DTYPE if dice.flip(0.3)}
        self.spec = replace(spec, **changes)
        self.take(Scan(self.trial, self.spec, draw(self.spec, self.trial.device, dice.backward)))
        for limit in spec.limit or ():  # the gradient jumps there, and float32 may fall on the other side
            dt = self.tensors["dt"]
            step = dt.double() + self.tensors.get("dt_bias", 0.0)
            near = ((softplus(step) if self.spec.softplus else step) / limit - 1).abs() < 1e-4
            self.tensors["dt"] = torch.where(near, dt + (0.25 if self.spec.softplus else limit / 4), dt)

    def judge(self, tensors: Tensors, results: Tensors) -> None:
        if not self.dice.large:  # its oracle would take ten gigabytes, so `alone` judges each of its sequences
            super().judge(tensors, results)

    def alone(self, results: Tensors) -> Pairs:
        spans, finals, listed = self.spec.spans()
        whole = Scan(self.trial, replace(self.spec, final=True), self.tensors)
        filled = [at for at, span in enumerate(spans) if span.start < span.end]
        for at in filled if self.dice.large else [self.dice.choice(filled)]:
            span, owners = spans[at], {"final_states": finals, "varlen_states": listed}
            places = {name: [each == at for each in owners[name]] for name in owners if name in results}
            entries = {name: slice(row := own.index(True), row + 1) for name, own in places.items() if any(own)}
            flowing = [self.tensors[name][entry].float() for name, entry in entries.items() if self.dice.backward]
            single = whole.alone(span, sum(flowing[1:], flowing[0]) if flowing else None)
            got = single.call()
            if self.dice.large:
                single.judge(got)
            share = pick(results, OF_TOKENS, span.tokens)
            for name, entry in entries.items():
                got[name], share[name] = got["final_states"].to(results[name].dtype), results[name][entry]
            if span.initial is not None:
                share.update(pick(results, ["dinitial_states"], slice(span.initial, span.initial + 1)))
            yield got, share
