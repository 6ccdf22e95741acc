"""What a code object says of its kernel."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class CodeObject:
    """`parameters` holds the (offset, size) of each argument that a launch must supply.

    A cubin does not count its spills; they show as `local_bytes`. `code` is the machine code, one item for each
    function. `abi_version` is a cubin's ELF ABI version, and None for an hsaco. An `exclusive` cubin, such as
    sm_100a's, loads on that compute capability alone.
    """

    target: str
    parameters: tuple[tuple[int, int], ...]
    registers: int
    local_bytes: int
    static_shared: int
    max_threads: int | None
    warp_size: int
    spills: int | None = None
    scalar_spills: int | None = None
    abi_version: int | None = None
    exclusive: bool = False
    code: tuple[bytes, ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class Instructions:
    """`compare_and_swap` is counted because compilers build from it the floating-point atomics that a GPU lacks."""

    total: int = 0
    matrix: int = 0
    float_atomic: int = 0
    compare_and_swap: int = 0
    operand_overwrites: int = 0
    early_arrivals: int = 0
