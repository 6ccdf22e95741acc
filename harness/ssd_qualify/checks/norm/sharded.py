"""The check of `sharded_rmsnorm_fn`, with one process in the place of each rank in turn."""

import torch

from ..trial import Trial
from .subject import Norm

_RANKS = 4


def sharded(trial: Trial, call: Norm) -> None:
    """Rows that are cut across four ranks are within the bounds of float64 for the whole rows."""
    shards = list(zip(*(call.tensors[name].chunk(_RANKS, -1) for name in ("x", "weight", "z")), strict=True))
    shares: list[torch.Tensor] = []

    def note(own: torch.Tensor) -> torch.Tensor:
        shares.append(own)
        return own[None]

    norm, eps = trial.bundle.sharded_rmsnorm_fn, call.spec.eps
    with trial.forced():
        for shard in shards:
            norm(*shard, eps, note)
        results = {"out": torch.cat([norm(*shard, eps, lambda _: torch.stack(shares)) for shard in shards], -1)}
    trial.record(results)
    call.judge(results)
