"""Random calls of the row-wise functions."""

from ..formats import FLOATS
from ..public.call import Dice, OfSubject, Pairs
from ..trial import Tensors
from .oracle import ACTIVATIONS
from .subject import SOFTMAXES, SUMS, Rowwise, Spec


class RandomRowwise(OfSubject):
    spec: Spec

    def draw(self, dice: Dice) -> None:
        function = dice.choice(("gated_activation", "combine_experts", *SUMS, *SOFTMAXES))
        self.spec = Spec(
            *("gated_activation" if dice.anchor else function, dice.dtype, dice.backward),
            *(dice.extent(dice.sized(5, 70, 1200)), dice.extent(dice.sized(70, dice.choice((70, 600, 9000)), 3000))),
            other=dice.choice((None, *FLOATS)),
            index=dice.index(),
            activation=dice.choice(list(ACTIVATIONS)),
            gated=dice.flip(0.7),
            temperature=dice.choice((1.0, 0.6, 2.0)),
            ranks=dice.randint(1, 4),
            values=dice.choice(("typical", "typical", "extreme")),
        )
        self.take(Rowwise.draw(self.trial, vars(self.spec)))

    def alone(self, results: Tensors) -> Pairs:
        rows = slice(row := self.dice.randrange(self.spec.rows), row + 1)
        yield self.run(self.tensors | self.subject.rows(self.tensors, rows)), self.subject.rows(results, rows)
