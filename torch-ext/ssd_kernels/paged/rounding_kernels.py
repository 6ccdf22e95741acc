"""Stochastic rounding. rounding.py has the same arithmetic for the CPU."""

import triton
import triton.language as tl


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    """MurmurHash3's finaliser. Philox would take ten times the instructions of the update itself."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def key(seed: tl.tensor, token: tl.tensor) -> tl.tensor:
    return _mix(_mix(seed.to(tl.uint32) ^ _mix((seed >> 32).to(tl.uint32))) + tl.cast(token, tl.uint32))


@triton.jit
def rounded(value: tl.tensor, key: tl.tensor, element: tl.tensor, is_bf16: tl.tensor) -> tl.tensor:
    """One of the two neighbours of `value` in 16 bits, as float32. Each is as likely as it is near."""
    noise = _mix(element.to(tl.uint32) * 0x9E3779B9 + key) >> 16
    bits, size = value.to(tl.uint32, bitcast=True), tl.abs(value)
    coarse = (bits + noise) >> 16 << 16
    # Below 2**-14 fp16 has a fixed step. Adding that much gives a float32 whose step is the same.
    lift = tl.where(size < 2.0**-14, 2.0**-14, 0.0)
    fine = (((size + lift).to(tl.uint32, bitcast=True) + (noise >> 3)) >> 13 << 13).to(tl.float32, bitcast=True) - lift
    result = tl.where(is_bf16, coarse, fine.to(tl.uint32, bitcast=True) | bits >> 31 << 31)
    return tl.where(value == value, result.to(tl.float32, bitcast=True), value)
