"""Compiles an mma.sync kernel for the CPU. Its inline PTX becomes calls of stand_ins/ptx_on_host.h."""

import ctypes
import re
import subprocess

from tests.support.paths import ROOT, TESTS

STAND_INS = TESTS / "stand_ins"
_KNOWN = set(re.findall(r"\w+", (STAND_INS / "ptx_on_host.h").read_text()))
_STRING = r'"(?:[^"\\]|\\.)*"'
_TYPES = {".pred": "bool", ".b16": "uint16_t"}


def _closing(text, opening):
    """The index of the parenthesis that matches the one at `opening`."""
    depth = 0
    for token in re.compile(rf"{_STRING}|[()]").finditer(text, opening):
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if not depth:
            return token.start()
    raise ValueError(f"unbalanced: {text[opening : opening + 80]}")


def _statement(arguments):
    """C++ for one asm statement. Instructions that the stand-in lacks stop the kernel that reaches them."""
    template = re.match(rf"(?:\s*{_STRING})*", arguments)[0]
    starts = (found.end() - 1 for found in re.finditer(r'"[=+&]*[a-z]"\s*\(', arguments))
    operands = [arguments[start : _closing(arguments, start) + 1] for start in starts]
    text = "".join(piece[1:-1] for piece in re.findall(_STRING, template))
    lines = []
    for line in filter(str.strip, re.sub(r"\\n|[{}\[\]]", " ", text).split(";")):
        guard, opcode, rest = re.fullmatch(r"\s*(?:@(\S+)\s+)?(\S+)\s*(.*)", line).groups()
        name = re.sub(r"\.|::", "_", opcode)
        if opcode == ".reg" and rest.split()[0] in _TYPES:
            lines.append(f"{_TYPES[rest.split()[0]]} {rest.split(maxsplit=1)[1]};")
        elif name in _KNOWN:
            given = re.sub(r"%(\d+)", lambda number: operands[int(number[1])], rest)
            lines.append(f"if ({guard or 'true'}) ptx::{name}({given});")
        else:
            return f'fail("the stand-in has no {opcode}")'
    return f"do {{ {' '.join(lines)} }} while (0)"


def translate(source):
    parts, done = [], 0
    for found in re.finditer(r"\basm\s*(?:volatile\s*)?\(", source):
        end = _closing(source, found.end() - 1)
        parts += [source[done : found.start()], _statement(source[found.end() : end])]
        done = end + 1
    return "".join(parts) + source[done:]


def build(source, folder, edit=lambda text: text):
    """Returns launch(width, height, depth, packed parameters). `edit` may plant a fault in the preprocessed text."""
    defines = [f"-D{name}={value}" for name, value in source.defines.items()]
    expand = ["c++", "-E", "-P", "-x", "c++", "-D__CUDA_ARCH__=800", f"-I{ROOT / 'csrc'}", *defines]
    text = subprocess.run([*expand, ROOT / "csrc" / source.file], check=True, capture_output=True, text=True).stdout
    translated, library = folder / "kernel.cpp", folder / "kernel.so"
    translated.write_text(translate(edit(text)))
    command = ["c++", "-std=c++17", "-O1", "-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing", "-w"]
    command += ["-Wno-narrowing", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error", "-Wl,-Bsymbolic"]
    command += [f'-DSOURCE="{translated}"', f"-DKERNEL={source.function}"]
    command += [f"-DTHREADS={source.threads}", f"-DSHARED_BYTES={source.shared}"]
    subprocess.run([*command, STAND_INS / "warps_on_host.cpp", "-o", library], check=True)
    return ctypes.CDLL(str(library)).launch
