"""Plants each fault in a copy of the package, runs its check in Triton's interpreter, and prints the outcomes.

    TRITON_INTERPRET=1 PYTHONPATH=harness python tests/faults/runner.py

Each copy is loaded in a process of its own, forked after the slow imports. The output is one JSON object: for
each fault, the first failure on the faulty copy and on the untouched sources, or null where there was none.
"""

import importlib
import json
import multiprocessing
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import torch
from catalogue import FAULTS

from ssd_qualify.checks import Options, plan, run_case
from ssd_qualify.run.interpreter import fix_order_of_sums

SOURCES = Path(__file__).resolve().parents[2] / "torch-ext" / "ssd_kernels"
SLOTS = {"gemm": "gemm.product", "scan": "scan.forward", "scan_backward": "scan_backward.reverse"}
SLOTS.update(conv="conv.forward", conv_backward="conv_backward.tokens", conv_update="conv_update.pieces")
SLOTS["gemm.transposition"] = "gemm.transpose"
SLOTS.update({"gemm.copying": "gemm.copy", "gemm.remembered": "gemm.copy", "gemm.ends": "gemm.ends"})
SLOTS.update(norm="norm.forward", norm_backward="norm_backward.rows")
SLOTS.update(residual_norm="residual_norm.forward", residual_norm_backward="residual_norm_backward.rows")
SLOTS.update(varlen_states="varlen_states.gather")
SLOTS.update(attention="attention.forward", attention_backward="attention_backward.keys")
SLOTS.update(rowwise="rowwise.reduction", rowwise_backward="rowwise_backward.combination")
SLOTS.update(scaled_gemm="scaled_gemm.product", quantize="quantize.blocks", quantized_rmsnorm="quantized_rmsnorm.rows")
SLOTS.update(conv2d="conv2d.product", conv2d_backward="conv2d_backward.input")
SLOTS.update(gemm_backward="gemm_backward.groups")
SLOTS.update(paged_conv="paged_conv.pieces", paged_decode="paged_decode.pieces", paged_prefill="paged_prefill.move")
SLOTS["stream.pages"] = "paged_decode.pieces"
SLOTS.update(state_update="state_update.token", stream="stream.plan")


def first_failure(folder, check, precision):
    """Of the check's cases, on the first Triton route that it applies to."""
    sys.path.insert(0, str(folder))
    package = importlib.import_module("ssd_kernels")
    operation = check.partition(".")[0]
    slots = {SLOTS[operation], SLOTS.get(check)}
    routes = [r for r in package.routes() if r["language"] == "triton" and slots & set(r["slots"])]
    cases = plan(routes, "interpreter", Options("interpreter", (operation,), (precision,)))
    cases = [case for case in cases if case.check == check]
    cases = [case for case in cases if case.route == cases[0].route]
    if not cases:
        raise LookupError(f"the interpreter suite has no case of {check}")
    outcomes = (run_case(package, case, torch.device("cpu")) for case in cases)
    return next((f"{outcome.status}: {outcome.message}" for outcome in outcomes if outcome.status != "pass"), None)


def in_a_new_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        try:
            return pool.submit(first_failure, *arguments).result()
        except BrokenProcessPool:
            return "the process died"
        except Exception as error:
            return f"raised {error!r}"


def planted(fault):
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(SOURCES, Path(folder) / SOURCES.name, ignore=shutil.ignore_patterns("__pycache__"))
        text = (copy / fault.file).read_text()
        if fault.correct not in text:
            return f"could not be planted: {fault.file} no longer has {fault.correct!r}"
        (copy / fault.file).write_text(text.replace(fault.correct, fault.faulty))
        return in_a_new_process(folder, fault.check, fault.precision)


def main():
    torch.set_num_threads(1)
    fix_order_of_sums()
    faults = [fault for fault in FAULTS if fault.name in sys.argv[1:] or not sys.argv[1:]]
    checks = {(fault.check, fault.precision) for fault in faults}
    untouched = {key: in_a_new_process(SOURCES.parent, *key) for key in checks}
    outcomes = {f.name: {"planted": planted(f), "untouched": untouched[f.check, f.precision]} for f in faults}
    print(json.dumps(outcomes, indent=1))


if __name__ == "__main__":
    main()
