"""Random sessions of a streaming cache."""

import torch

from ..cases import Params
from ..public.call import Dice
from ..public.promises import compile_whole, drawn
from ..trial import Trial
from .checks import splits
from .subject import Session, Spec


def _alike(session: Session, dice: Dice) -> None:
    """Calls of one shape, with other tokens, slots and offsets. From the third on, the bundle replays the second."""
    for _ in range(4):
        session.feed(dice.sample(range(3), 2), 90, dice.offsets(90, 2))
        session.feed(dice.sample(range(3), 2), 1)
    session.verify()


def sessions(trial: Trial, base: Params, seeds: list[str], backend: str | None = None) -> None:
    """A cache of a random shape has a prefill's bits. With a `backend` its two methods are compiled."""
    for seed in seeds:
        dice = Dice("stream", base, seed)
        groups = dice.randint(1, dice.sized(1, 3, 2))
        spec = {
            "dtype": dice.dtype,
            "heads": groups * dice.sized(1, dice.randint(1, 3), 16),
            "groups": groups,
            "headdim": dice.extent(dice.sized(8, 136, 64)),
            "dstate": dice.extent(dice.sized(8, 256, 128)),
            "slots": dice.sized(3, dice.randint(3, 6), 12),
            "window": dice.choice((0, 1, 5, 17, 64)),
            "width": dice.randint(2, 8),
            "D": dice.choice(("head", "channel", None)),
            "bare": dice.flip(0.3),
        }
        with drawn(trial, seed, spec):
            if not dice.tiny and not backend:
                splits(trial, spec, seed, turns=dice.sized(0, 12, 4))
                _alike(Session(trial, Spec(**spec)), dice)
                continue
            session = Session(trial, Spec(**spec))
            if backend:
                torch.compiler.reset()
                for name in ("scan", "conv"):
                    setattr(session.cache, name, compile_whole(getattr(session.cache, name), backend))
            session.pack([(0, dice.randint(17, 63)), (2, 0), (1, 1)])  # too long for a step, so it is gathered
            for _ in range(2):
                session.feed([1, 0], 1)
            session.verify()
