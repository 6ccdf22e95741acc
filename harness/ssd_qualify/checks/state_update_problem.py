"""One state update: its description in a case's parameters, its seeded tensors, and its float64 oracle."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields

import torch
from torch.nn.functional import silu, softplus

from .draws import Draws, upload
from .formats import DTYPES, ROUNDOFF, smallest_subnormal
from .trial import Tensors, Tolerance, Trial

PER_ROW = ("x", "dt", "B", "C", "z")
SLOTS = "state_batch_indices"

_UNIT = ROUNDOFF[torch.float32]
_FLOOR = 2.0**-100  # what a decay that was flushed to zero would have left


@dataclass(frozen=True)
class Spec:
    """`dtype` is the state's. The defaults turn every option on but `slots`.

    heads:    0 for tensors with no axis of heads.
    matrix:   A varies along dstate.
    tied:     dt, A, D and dt_bias have stride 0 along the channels, as in Mamba-2.
    dtypes:   of the inputs that are not bf16.
    extreme:  |A·Δ| reaches 1e6, and softplus and silu get arguments out to ±60.
    """

    dtype: str
    dim: int
    dstate: int
    matrix: bool
    batch: int = 3
    heads: int = 4
    groups: int = 2
    tied: bool = False
    absent: Sequence[str] = ()
    softplus: bool = True
    slots: Sequence[int] | None = None
    pool: int | None = None
    index: str = "int32"
    dtypes: Mapping[str, str] = field(default_factory=dict)
    extreme: bool = False

    def __str__(self) -> str:
        usual = Spec("", 0, 0, False, batch=0, heads=-1)
        values = ((item.name, getattr(self, item.name)) for item in fields(self))
        return " ".join(f"{name}={str(value)[:80]}" for name, value in values if value != getattr(usual, name))


def draw(spec: Spec, device: torch.device) -> Tensors:
    """The call's tensors, by parameter name."""
    draws = Draws(str(spec), device)
    heads, groups = ((spec.heads,), (spec.groups,)) if spec.heads else ((), ())
    channels, own = (*heads, spec.dim), (*heads, 1 if spec.tied else spec.dim)
    wide, grouped = (spec.batch, *channels), (spec.batch, *groups, spec.dstate)
    raw = (-60.0, 60.0) if spec.extreme else (-3.0, 2.0) if spec.softplus else (-0.02, 0.1)
    rates = draws.uniform((*own, spec.dstate if spec.matrix else 1), 0.0, math.log(2e4 if spec.extreme else 16))
    drawn = {
        "x": (draws.normal(wide, torch.float32), wide),
        "dt": (draws.uniform((spec.batch, *own), *raw), wide),
        "A": (-rates.exp_(), (*channels, spec.dstate)),
        "B": (draws.normal(grouped, torch.float32), grouped),
        "C": (draws.normal(grouped, torch.float32), grouped),
        "D": (draws.normal(own, torch.float32), channels),
        "z": (draws.uniform(wide, *((-60.0, 60.0) if spec.extreme else (-4.0, 4.0))), wide),
        "dt_bias": (draws.uniform(own, *((-4.0, -2.0) if spec.softplus else (0.0, 0.01))), channels),
    }
    pool = spec.batch if spec.pool is None else spec.pool
    tensors = {"state": draws.normal((pool, *channels, spec.dstate), DTYPES[spec.dtype])}
    for name, (values, shape) in drawn.items():
        if name not in spec.absent:
            tensors[name] = values.to(DTYPES[spec.dtypes.get(name, "bf16")]).expand(shape)
    if spec.slots is not None:
        tensors[SLOTS] = upload(torch.tensor(spec.slots, dtype=getattr(torch, spec.index)), device)
    return tensors


def judge(trial: Trial, spec: Spec, tensors: Tensors, results: Tensors) -> None:
    """Hold `out` and `state` to float64, and the rows and slots that take no part to their exact values."""
    before, out, after = tensors["state"], results["out"], results["state"]
    slots = list(range(spec.batch) if spec.slots is None else spec.slots)
    rows = [row for row, slot in enumerate(slots) if 0 <= slot < len(before)]
    used = [slots[row] for row in rows]

    def pick(tensor: torch.Tensor, indices: Sequence[int]) -> torch.Tensor:
        return tensor[upload(torch.tensor(indices, dtype=torch.int64), tensor.device)]

    if len(used) < len(before):
        idle = sorted(set(range(len(before))) - set(used))
        trial.expect_same("changed in a slot of no row", {"state": pick(after, idle)}, {"state": pick(before, idle)})
    if len(rows) < spec.batch:
        skipped = [row for row, slot in enumerate(slots) if slot < 0]
        beyond = [row for row, slot in enumerate(slots) if slot >= len(before)]
        trial.expect_none(pick(out, skipped) != 0, "out is not zero where the slot is negative")
        trial.expect_none(~pick(out, beyond).isnan(), "out is not NaN where the slot is past the end")

    given = {name: pick(tensor, rows) if name in PER_ROW else tensor for name, tensor in tensors.items()}
    expected = evaluate(spec, {**given, "state": pick(before, used)})
    for name, got, like in (("state", pick(after, used), before), ("out", pick(out, rows), tensors["x"])):
        reference, error = expected[name]
        bound = error + (reference.abs() + error) * ROUNDOFF[like.dtype] + smallest_subnormal(like.dtype) / 2 + _FLOOR
        trial.expect_close(name, got, like.dtype, reference, Tolerance(bound, None))


def evaluate(spec: Spec, tensors: Tensors) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """Each result in float64, with a bound on float32's error in it. docs/state-update.md derives the bounds."""
    given = {name: tensor.double() for name, tensor in tensors.items() if name != SLOTS}
    x, raw = given["x"], given["dt"] + given.get("dt_bias", 0.0)
    step = softplus(raw, threshold=40) if spec.softplus else raw
    slack = (16 + 3 * (-raw).clamp(min=0))[..., None] if spec.softplus else 1  # the error of Δ, in roundings
    B, C = (given[name].repeat_interleave(spec.heads // spec.groups, 1) if spec.heads else given[name] for name in "BC")
    exponent = step[..., None] * given["A"]
    kept, added = given["state"] * exponent.exp(), (step * x)[..., None] * B[..., None, :]
    state = kept + added
    state_error = _UNIT * (kept.abs() * (exponent.abs() * (slack + 3) + 6) + added.abs() * (slack + 4))

    terms, skip = state * C[..., None, :], x * given.get("D", 0.0)
    out, depth = terms.sum(-1) + skip, 11 + spec.dstate // 256
    out_error = (state_error * C.abs()[..., None, :]).sum(-1) + depth * _UNIT * (terms.abs().sum(-1) + skip.abs())
    if "z" in given:
        gate = silu(given["z"])
        out, out_error = out * gate, (out_error + _UNIT * (12 + 2 * given["z"].abs()) * out.abs()) * gate.abs()
    return {"state": (state, state_error), "out": (out, out_error)}
