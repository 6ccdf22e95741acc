"""Random calls of attention."""

from ..public.call import Dice, OfSubject, Pairs
from ..subject import pick
from ..trial import Tensors
from .subject import Attention, Spec


class RandomAttention(OfSubject):
    written, replayed = ("out",), True
    spec: Spec
    subject: Attention

    def draw(self, dice: Dice) -> None:
        packed, most = dice.flip(), dice.sized(20, dice.choice((70, 300, 1300)), 700)
        decodes = not dice.backward and not dice.tiny and dice.flip(0.3)
        lengths = [
            [dice.extent(3 if decodes else min(most, 700)), dice.extent(most)] for _ in range(dice.sized(2, 3, 6))
        ]
        for pair in lengths:
            pair[0] = pair[0] * (dice.anchor or dice.flip(0.9)) if packed else lengths[0][0]
        self.spec = Spec(
            dice.dtype,
            dice.backward,
            [[queries, queries] for queries, _ in lengths] if not decodes and dice.flip() else lengths,
            headdim=16 if dice.tiny else dice.extent(dice.choice((64, 128, 128, 256))),
            key_heads=dice.sized(1, dice.randint(1, 3), 4),
            group=dice.sized(dice.randint(1, 2), dice.choice((1, 2, 4, 7)), 4),
            causal=dice.flip(0.7),
            window=dice.extent(most) if dice.flip(0.3) else None,
            scale=dice.choice((None, None, 0.3)),
            packed=packed,
            margin=dice.choice((0, 0, 5)),
            page=0 if dice.backward or dice.flip() else dice.choice((1, 16, 16, 48, 256)),
            index=dice.index(),
            into=not dice.backward and dice.flip(0.3),
            stale=None,
        )
        self.take(Attention.draw(self.trial, vars(self.spec)))

    def alone(self, results: Tensors) -> Pairs:
        number = self.dice.randrange(len(self.spec.lengths))
        got = self.subject.alone(self.subject.sequences(self.tensors)[number]).call()
        yield pick(got, got, 0), self.subject.sequences(results)[number]
