"""The audit: it passes the built bundle, agrees with NVIDIA's tools, and fails what it should."""

import dataclasses
import hashlib
import importlib
import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import elftools
import msgpack
import pytest

from ssd_qualify.audit import elf, read_code_object, rules, sass
from ssd_qualify.audit.code_object import Instructions
from ssd_qualify.errors import Refusal
from ssd_qualify.run import sanitizer
from tests.support.harness import edit_json
from tests.support.paths import ROOT

HARNESS = ROOT / "harness"

try:
    NVDISASM = sass.find_nvdisasm()
except Refusal as refusal:
    pytest.skip(str(refusal), allow_module_level=True)


def nvidia_tool(name, *words):
    return subprocess.check_output([Path(NVDISASM).resolve().with_name(name), *words], text=True)


def assemble(source, folder, arch):
    (folder / "k.ptx").write_text(source)
    nvidia_tool("ptxas", f"-arch={arch}", folder / "k.ptx", "-o", folder / "k.cubin")
    return folder / "k.cubin"


def edit_first_route(harness, backend, target, change):
    def edit(manifest):
        route = next(iter(manifest["routes"].values()))
        change(route, route["objects"][target])

    edit_json(harness.entry / f"torch-{backend}/manifest.json", edit)


@pytest.mark.slow
def test_the_built_bundle_passes_with_only_the_libraries_in_the_lock(bundle_path, variants, tmp_path):
    for library in (elftools, msgpack):
        (tmp_path / library.__name__).symlink_to(library.__path__[0])
    command = [sys.executable, "-S", "-m", "ssd_qualify.audit", bundle_path, "--nvdisasm", NVDISASM, "--report", "json"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (HARNESS, tmp_path)))}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    report = json.loads(done.stdout or pytest.fail(done.stderr))
    assert (report["problems"], done.returncode) == ([], 0)
    assert len(report["objects"]) == sum(len(r["objects"]) for v in variants.values() for r in v.routes.values())


def test_cubin_resources_are_those_that_cuobjdump_prints(variants):
    variant = variants["cuda"]
    for target in variant.targets:
        for route in {route["objects"][target]["entry"]: route for route in variant.routes_on(target)}.values():
            file = variant.path / route["objects"][target]["file"]
            read = read_code_object(file.read_bytes(), route["objects"][target]["entry"])
            printed = re.search(r"REG:(\d+) STACK:(\d+)", nvidia_tool("cuobjdump", "--dump-resource-usage", file))
            assert (read.registers, read.local_bytes) == tuple(map(int, printed.groups())), file


@pytest.mark.parametrize(("backend", "target"), [("cuda", "sm_90a"), ("rocm", "gfx942")])
@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda route, code: code["layout"][1].update(offset=12), "but the kernel reads"),
        (lambda route, code: code["layout"].pop(), "but the kernel takes"),
        (lambda route, code: code.update(shared=300_000), "bytes of shared memory"),
        (lambda route, code: code.update(threads=2048), "2048 threads, but is compiled for"),
        (lambda route, code: code.update(threads=1), "1 threads, but is compiled for"),
        (lambda route, code: code.update(entry="other"), "no kernel named other"),
        (lambda route, code: code.update(sha256="0" * 64), "SHA-256"),
        (lambda route, code: route.update(max_registers=8), "above its cap of 8"),
    ],
)
def test_a_manifest_that_its_code_contradicts_fails(harness, backend, target, change, said):
    other = {"cuda": "rocm", "rocm": "cuda"}[backend]
    (harness.entry / f"torch-{other}/manifest.json").unlink()
    edit_first_route(harness, backend, target, change)
    ending = harness("audit", harness.entry)
    assert ending.status == 1 and said in ending.out


def test_stray_code_and_code_with_atomics_for_another_gpu_fail(harness, tmp_path):
    source = sanitizer.control_source("k").replace("st.global.u32", "red.global.add.f32")
    image = assemble(source, tmp_path, "sm_80").read_bytes()
    (harness.entry / "torch-cuda/planted.cubin").write_bytes(image)
    planted = {"file": "planted.cubin", "entry": "k", "sha256": hashlib.sha256(image).hexdigest()}
    edit_first_route(
        harness, "cuda", "sm_90a", lambda route, code: (code.update(planted), route.update(matrix_units=True))
    )
    ending = harness("audit", harness.entry)
    assert ending.status == 1
    for said in ("is code for sm_80", "1 floating-point atomics", "no matrix instruction", "in no route"):
        assert said in ending.out


@pytest.mark.parametrize(
    ("compiler_of", "arch", "target", "said"),
    [
        ("sm_110", "sm_90a", "sm_90a", ["it has ELF ABI version 8, and a driver for CUDA 12.0 reads up to 7"]),
        ("sm_110", "sm_80", "sm_80", ["it has ELF ABI version 8, and a driver for CUDA 12.0 reads up to 7"]),
        ("sm_90a", "sm_90a", "sm_90a", []),
        ("sm_100", "sm_100f", "sm_100", []),
        ("sm_100", "sm_100a", "sm_100", ["it is sm_100a code, but must load on 10.0, 10.3, 10.7"]),
        ("sm_110", "sm_120a", "sm_120", ["it is sm_120a code, but must load on 12.0, 12.1"]),
    ],
)
def test_code_that_a_named_driver_or_gpu_would_refuse_fails(
    variants, tmp_path, monkeypatch, compiler_of, arch, target, said
):
    monkeypatch.syspath_prepend(ROOT / "nix")
    ptxas = importlib.import_module("dev_bundle").cuda_tools(compiler_of) / "bin/ptxas"
    (tmp_path / "k.ptx").write_text(sanitizer.control_source("k"))
    subprocess.run([ptxas, f"-arch={arch}", "k.ptx", "-o", "k.cubin"], cwd=tmp_path, check=True)
    read = read_code_object((tmp_path / "k.cubin").read_bytes(), "k")
    assert rules.loading_problems(variants["cuda"].targets[target], read) == said


def test_a_cubin_of_cuda_13_fails_the_audit_unless_the_manifest_asks_for_that_driver(harness):
    code = harness.variants["cuda"].routes[harness.routes[0]]["objects"]["sm_90a"]
    read = dataclasses.replace(read_code_object(harness.variants["cuda"].read_code(code), code["entry"]), abi_version=8)
    arguments = harness.variants["cuda"].routes[harness.routes[0]], code
    counts = Instructions(total=1, matrix=1)
    target = harness.variants["cuda"].targets["sm_90a"]
    assert ["ELF ABI version 8" in text for text in rules.problems(*arguments, target, read, counts)] == [True]
    assert rules.problems(*arguments, {**target, "cuda": "13.0"}, read, counts) == []


def test_only_code_from_another_targets_ptx_has_its_own_cap_at_most_a_third_higher(variants):
    for variant in variants.values():
        for route in variant.routes.values():
            for target, code in route["objects"].items():
                most = route["max_registers"] * 4 // 3 if variant.targets[target]["ptx_of"] else route["max_registers"]
                assert code.get("max_registers", 0) <= most, (route["name"], target)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_atomics_are_told_apart_in_real_sass(tmp_path, arch):
    store = "st.global.u32 [%pointer], %value;"
    atomics = """
        .reg .f64 %wide; cvt.rn.f64.u32 %wide, %value;
        red.global.add.u32 [%pointer], %value;
        red.global.add.f32 [%pointer + 8], %value;
        red.global.add.f64 [%pointer + 16], %wide;
        atom.global.add.noftz.f16x2 %value, [%pointer + 24], %value;
        atom.shared.add.f32 %value, [word], %value;
    """
    file = assemble(sanitizer.control_source("k").replace(store, atomics + store), tmp_path, arch)
    counts = sass.count(sass.disassemble(file, NVDISASM))
    assert (counts.float_atomic, counts.matrix) == (3, 0) and counts.compare_and_swap >= 1
    read = read_code_object(file.read_bytes(), "k")
    assert (read.parameters, read.static_shared) == (((0, 8),), 4)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_120"])
def test_cubins_that_are_disassembled_together_count_as_they_do_alone(variants, tmp_path, target):
    codes = [route["objects"][target] for route in random.Random(0).sample(variants["cuda"].routes_on(target), 2)]
    atomic = sanitizer.control_source("k").replace("st.global.u32", "red.global.add.f32")
    first, last = ((variants["cuda"].path / code["file"], code["entry"]) for code in codes)
    files = dict([first, (assemble(atomic, tmp_path, target), "k"), last])
    cubins = [read_code_object(file.read_bytes(), entry) for file, entry in files.items()]
    together = sass.count_together(cubins, NVDISASM)
    assert together == [sass.count(sass.disassemble(file, NVDISASM)) for file in files]
    assert [counts.float_atomic for counts in together] == [0, 1, 0]
    with pytest.raises(ValueError):
        sass.count_together([dataclasses.replace(cubins[0], code=(b"\xff" * 16,)), *cubins], NVDISASM)


def test_a_half_precision_move_is_no_matrix_instruction():
    listing = "  /*0010*/  HFMA2.MMA R1, -RZ, RZ, 0, 0 ;\n  /*0020*/  @!P0 HGMMA.64x8x16.F32 R24, gdesc[UR4], R24 ;\n"
    assert sass.count(listing).matrix == 1


@pytest.mark.parametrize(("backend", "section"), [("cuda", ".nv.info"), ("rocm", ".text")])
@pytest.mark.parametrize(("field", "value"), [(32, 1 << 40), (8, 0x800)], ids=["sh_size", "SHF_COMPRESSED"])
def test_a_section_that_is_not_all_in_the_file_is_refused(variants, backend, section, field, value):
    code = next(iter(next(iter(variants[backend].routes.values()))["objects"].values()))
    image = bytearray(variants[backend].read_code(code))
    file = elf.parse(bytes(image))
    at = file["e_shoff"] + file["e_shentsize"] * file.get_section_index(section) + field
    image[at : at + 8] = value.to_bytes(8, "little")
    with pytest.raises(ValueError, match="lies past the end of the file, or is compressed"):
        read_code_object(bytes(image), code["entry"])


def test_damaged_code_objects_raise_only_value_errors(variants):
    generator = random.Random(0)
    for variant in variants.values():
        code = next(iter(next(iter(variant.routes.values()))["objects"].values()))
        image = (variant.path / code["file"]).read_bytes()
        for size in (0, 10, 64, *range(100, len(image) - 500, len(image) // 20)):
            with pytest.raises(ValueError):
                read_code_object(image[:size], code["entry"])
        refused = 0
        for _ in range(300):
            damaged = bytearray(image)
            for _ in range(8):
                damaged[generator.randrange(-2000, 3000)] = generator.randrange(256)
            try:
                read_code_object(bytes(damaged), code["entry"])
            except ValueError:
                refused += 1
        assert refused


@pytest.mark.parametrize(
    ("between", "overwrites"),
    [
        ("LDS.64 R92, [R1]", 0),
        ("MOV R55, RZ", 0),
        ("MOV R56, RZ", 1),
        ("MOV R87, RZ", 1),
        ("SHFL.BFLY PT, R88, R3, 0x1, 0x1f", 1),
        ("SHFL.BFLY PT, R3, R88, 0x1, 0x1f", 0),
        ("LOP3.LUT P0, R88, R3, 0x1, RZ, 0xc0, !PT", 1),
        ("ISETP.NE.AND P0, PT, R88, RZ, PT", 0),
        ("LDS.64 R90, [R1]", 1),
        ("STS [R1], R88", 0),
        ("WARPGROUP.DEPBAR.LE gsb0, 0x1 ;\n  /*0030*/ MOV R88, RZ", 1),
        ("WARPGROUP.DEPBAR.LE gsb0, 0x0 ;\n  /*0030*/ MOV R88, RZ", 0),
    ],
)
def test_a_write_to_a_running_products_operand_is_found(between, overwrites):
    listing = f"  /*0010*/ HGMMA.64x64x16.F32.BF16 R56, R88, gdesc[UR12].tnspB, R56, gsb0 ;\n  /*0020*/ {between} ;\n"
    assert sass.count(listing).operand_overwrites == overwrites


@pytest.mark.parametrize(
    ("between", "early"),
    [
        ("NOP", 1),
        ("FENCE.VIEW.ASYNC.S", 0),
        ("IMAD.U32 R10, R23.reuse, 0x10000, RZ", 0),
        ("IMAD.U32 R10, R16, 0x10000, RZ", 1),  # only the first load has ended
        ("IMAD.U32 R10, R24, 0x10000, RZ", 1),
        ("UMOV UR20, UR21", 1),
        ("LDSM.16.M88 R20, [R8]", 1),
        ("LDSM.16.MT88.2 R30, [R8] ;\n  /*0040*/ MOV R1, R31", 0),
        ("LDSM.16.M88 R30, [R8] ;\n  /*0040*/ MOV R1, R31", 1),
    ],
)
def test_an_arrival_that_can_overtake_an_ldmatrix_is_found(between, early):
    loads, arrival = ["LDSM.16.M88.4 R16, [R8]", "LDSM.16.M88.4 R20, [R9]"], "@!P3 SYNCS.ARRIVE.TRANS64.A1T0 RZ, [UR4]"
    listing = "".join(f"  /*0010*/ {line} ;\n" for line in (*loads, between, arrival))
    assert sass.count(listing + "  /*0050*/ UTMALDG.5D [UR8], [UR4] ;\n").early_arrivals == early
    assert sass.count(listing + "  /*0050*/ LDGSTS.E.BYPASS.128 [R1], desc[UR4][R2.64] ;\n").early_arrivals == 0
