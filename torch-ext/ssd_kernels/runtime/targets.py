"""The GPU architectures that routes are built for."""

from __future__ import annotations

from dataclasses import dataclass, replace

KIB = 1024
TENSOR_MAP_ALIGNMENT = 64


@dataclass(frozen=True)
class Target:
    name: str
    backend: str  # "cuda" or "rocm"
    arch: str  # as Triton spells it: "90", "gfx942"
    warp_size: int
    shared_limit: int  # bytes a block may use on every GPU that loads this target's code
    matrix_units: bool  # it has tensor cores, or AMD's matrix cores
    # The first offset in the parameter buffer at which a TMA tensor map may lie. A map is aligned in the constant bank,
    # where the parameters start at 0x160 on sm_80, 0x210 on sm_90, and 0x380 from sm_100 on.
    tensor_map_offset: int = 0
    capabilities: tuple[str, ...] = ()  # the compute capabilities that load its code
    cuda: str = ""  # the oldest release of CUDA whose driver loads its prebuilt code
    ptx_of: str = ""  # the target from whose PTX the build assembles its Triton routes, if not from their own

    @property
    def triton_target(self) -> str:
        return f"{'cuda' if self.backend == 'cuda' else 'hip'}:{self.arch}"


def _nvidia(name: str, capabilities: str, shared_kib: int, cuda: str, map_offset: int = 0, ptx_of: str = "") -> Target:
    arch = name.removeprefix("sm_").removesuffix("a")
    return Target(name, "cuda", arch, 32, shared_kib * KIB, True, map_offset, tuple(capabilities.split()), cuda, ptx_of)


# nix/bundle.nix reads each row's name, capabilities and `ptx_of` from its line.
TARGETS = {
    target.name: target
    for target in (
        # sm_86 and sm_89 have less shared memory than an A100.
        _nvidia("sm_80", "8.0 8.6 8.9", 99, cuda="12.0", map_offset=32),
        # Jetson's GPUs, Orin here and Thor as sm_110, load no other architecture's code.
        _nvidia("sm_87", "8.7", 163, cuda="12.0", map_offset=32, ptx_of="sm_80"),
        _nvidia("sm_90a", "9.0", 227, cuda="12.0", map_offset=48),
        # Triton would compile for sm_100a and sm_120a, which no other member of either family loads.
        _nvidia("sm_100", "10.0 10.3 10.7", 227, cuda="12.8", ptx_of="sm_80"),
        _nvidia("sm_110", "11.0", 227, cuda="13.0", ptx_of="sm_80"),
        _nvidia("sm_120", "12.0 12.1", 99, cuda="12.8", ptx_of="sm_80"),
        Target("gfx90a", "rocm", "gfx90a", 64, 64 * KIB, True),
        Target("gfx942", "rocm", "gfx942", 64, 64 * KIB, True),
        Target("gfx950", "rocm", "gfx950", 64, 160 * KIB, True),
        Target("gfx1030", "rocm", "gfx1030", 32, 64 * KIB, False),
        Target("gfx1100", "rocm", "gfx1100", 32, 64 * KIB, True),
        Target("gfx1201", "rocm", "gfx1201", 32, 64 * KIB, True),
    )
}

HOPPER = ("sm_90a",)
NVIDIA = tuple(name for name, target in TARGETS.items() if target.backend == "cuda")
NVIDIA_BUT_HOPPER = tuple(name for name in NVIDIA if name not in HOPPER)
CDNA = ("gfx90a", "gfx942", "gfx950")
RDNA2 = ("gfx1030",)
RDNA_WMMA = ("gfx1100", "gfx1201")
RDNA = RDNA2 + RDNA_WMMA
AMD = CDNA + RDNA
EVERYWHERE = NVIDIA + AMD


def cuda_target(major: int, minor: int) -> Target:
    """The target whose code a GPU of this compute capability loads, or a new one to compile for."""
    if major < 8:
        raise ValueError(f"this GPU has compute capability {major}.{minor}; ssd-kernels needs 8.0 or later")
    for target in TARGETS.values():
        if f"{major}.{minor}" in target.capabilities:
            return target
    return _nvidia(f"sm_{major}{minor}", f"{major}.{minor}", 99, cuda="12.0", map_offset=32 if major == 8 else 0)


def rocm_target(architecture: str) -> Target:
    """The target for an architecture as HIP reports it, such as `gfx942:sramecc+:xnack-`."""
    name = architecture.split(":")[0]
    return TARGETS.get(name) or replace(TARGETS[_nearest_amd(name)], name=name, arch=name)


def portable_stand_in(target: Target) -> str:
    """The known target whose Triton routes `target` compiles when it has no prebuilt code."""
    if target.backend == "cuda":
        return "sm_80"
    return target.name if target.name in TARGETS else _nearest_amd(target.name)


def _nearest_amd(name: str) -> str:
    if name.startswith("gfx9"):
        return "gfx90a"
    return "gfx1030" if name.startswith("gfx10") else "gfx1100"
