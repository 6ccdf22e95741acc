"""How far a scan result may lie from float64.

Each element must have |error| ≤ multiple · magnitude + floor. Its magnitude is the recurrence, and the chain rule, with
every product taken by its absolute value. With u = 2^-8 for bf16 and 2^-11 for fp16, the multiple is the sum of:

- Half-precision roundings, 3u. A term that stays within a block is rounded twice: in the masked C·Bᵀ·decay·dt matrix,
  and in the output. One that passes through the state is rounded three times: in x·weight, in the state as an operand,
  and in the output. A gradient can pass through the state, the state's gradient and the gate, which makes at most 6u.
- float32 arithmetic, 2^-13. Up to 256 + 64 truncating additions cost 4e-5. An exponent of up to 104, beyond which a
  term underflows, with a relative error of 2^-21 from softplus, its product and exp2, costs 5e-5. Products made of
  three TF32 terms cost 2e-6. Gradients get twice the sum. Hopper's float32 products, of three bf16 terms, get no more
  room, although each of a term's two can cost 3e-5 (typically 4e-6). So all their worst cases at once would not fit.
- Differences of sums. Half-precision routes take decays from float32 running sums, which on a model's ranges cost 2^-13
  over 64 tokens. A token's log2 decay is clamped at -150, so under steep decay a sum can reach 9,600 in a block and
  38,400 in a chunk, which STEEP_OUTPUT and STEEP_GRADIENT cover.
- One more rounding, for a result that is stored in another dtype than x's.

The floor is what may remain of a value that vanishes, such as the gradient of a clamped step, or that of A under steep
decay. It is FLOOR, half the smallest subnormal of the result's dtype, and in fp16 one block of `_underflow` errors.

Each whole tensor also has a bound on ‖error‖/‖reference‖. One bf16 rounding has a root mean square of 1.66e-3, so three
give 2.9e-3 and six 4.1e-3. The gradients of A, D and dt_bias, which are sums over all tokens, have SUMMED_WHOLE.
"""

import torch

from ..formats import DTYPES, ROUNDOFF, smallest_subnormal
from ..trial import Tensors, Tolerance, Trial
from .oracle import evaluate
from .spec import Spec

_BF16, _FP16, _FP32 = torch.bfloat16, torch.float16, torch.float32

# Each element: this multiple of the recurrence on absolute values.
OUTPUT_MULTIPLE = {_BF16: 3 * 2.0**-8 + 2.0**-11, _FP16: 3 * 2.0**-11 + 2.0**-11, _FP32: 2.0**-13}
GRADIENT_MULTIPLE = {_BF16: 6 * 2.0**-8 + 2.0**-10, _FP16: 6 * 2.0**-11 + 2.0**-10, _FP32: 2.0**-12}
# Half-precision routes take decays from differences of float32 sums, which a steep token makes coarse.
STEEP_OUTPUT, STEEP_GRADIENT = 2.0**-8, 2.0**-6

# The whole tensor: ‖error‖/‖reference‖.
OUTPUT_WHOLE = {_BF16: 3.5e-3, _FP16: 4.4e-4, _FP32: 2e-5}
GRADIENT_WHOLE = {_BF16: 5e-3, _FP16: 6.25e-4, _FP32: 1e-4}
SUMMED_WHOLE = {_BF16: 1e-2, _FP16: 1.25e-3, _FP32: 1e-4}
STEEP_WHOLE = {_BF16: 1e-2, _FP16: 1e-2, _FP32: 1e-3}

# What may remain of a value that vanishes, for inputs of order 1.
FLOOR = 2.0**-40

_STEEP = ("steep", "mixed", "spiked", "total")


def judge(trial: Trial, spec: Spec, tensors: Tensors, results: Tensors) -> None:
    """Hold every output and gradient of a call to both bounds."""
    reference, spread = evaluate(spec, tensors)
    magnitude = evaluate(spec, tensors, absolute=True).values
    for name, expected in reference.items():
        if trial.backward and name in spec.outputs():
            continue  # those are the forward checks' business
        dtype = spec.dtype_of(name)
        gradient = name not in spec.outputs()
        floor = FLOOR + smallest_subnormal(dtype) / 2
        element = magnitude[name].mul(_multiple(spec, dtype, gradient)).add_(floor + _underflow(spec, name, gradient))
        whole = _whole(spec, dtype, gradient, expected.numel(), summed=name in spread)
        scale: torch.Tensor | float = floor * expected.numel() ** 0.5 / (whole or 1)
        if name in spread and spec.heads < 64:
            scale = spread[name] * _coherence(spec, name) + scale
        trial.expect_close(name, results[name], dtype, expected, Tolerance(element, whole, scale))


def _multiple(spec: Spec, stored: torch.dtype, gradient: bool) -> float:
    computed = DTYPES[spec.dtype]
    multiple = (GRADIENT_MULTIPLE if gradient else OUTPUT_MULTIPLE)[computed]
    if spec.decay in _STEEP and computed != _FP32:
        multiple += STEEP_GRADIENT if gradient else STEEP_OUTPUT
    return multiple + (ROUNDOFF[stored] if stored != computed else 0.0)


def _coherence(spec: Spec, name: str) -> float:
    """How far a sum over tokens typically exceeds the norm of its terms.

    With few heads such a sum can come out near 0 by chance, so its error is held against its typical size.
    A pair of tokens enters the term of every token between them, so terms agree for as long as the state remembers.
    """
    if spec.dtype == "fp32":
        return 1.0
    memory = spec.length if spec.decay == "slow" else min(spec.length, 64)
    return 2.0 if name == "dD" else max(2.0, memory**0.5)


def _underflow(spec: Spec, name: str, gradient: bool) -> float:
    """An fp16 operand below 2^-14 is off by up to 2^-25 whatever its size, and meets factors of up to 4."""
    if spec.dtype != "fp16":
        return 0.0
    if gradient:
        return 2.0**-25 * 4 * 256 * (spec.dstate + spec.headdim)
    return 2.0**-25 * 4 * 64 * (1 + spec.dstate if name == "out" else 1)


def _whole(spec: Spec, stored: torch.dtype, gradient: bool, count: int, summed: bool) -> float | None:
    """None where a norm would rest on so few roundings that it is noise."""
    sampled = spec.batch * spec.length * spec.heads >= 128 and (count >= 256 or summed)
    ample = spec.dtype == "fp32" and stored == _FP32 and count >= 64 and not summed  # far above float32's noise
    if not sampled and not ample:
        return None
    table = STEEP_WHOLE if spec.decay in _STEEP else SUMMED_WHOLE if summed else GRADIENT_WHOLE
    if not gradient and table is not STEEP_WHOLE:
        table = OUTPUT_WHOLE
    return max(table[DTYPES[spec.dtype]], table[stored])
