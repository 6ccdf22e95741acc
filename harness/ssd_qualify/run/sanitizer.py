"""Runs the workers under compute-sanitizer, and records what each tool said.

A tool that instruments nothing also reports nothing. So each tool must first catch a control: a kernel with
a planted fault, under the name of one of the bundle's entries and the same options.
"""

import ctypes
import os
import re
import shutil
import subprocess
from collections.abc import Sequence

from ..bundle import Json
from ..case import Case
from ..errors import Refusal
from . import tasks
from .results import Result
from .runner import START_SECONDS, Runner
from .worker import Fault, Worker

TOOLS = ("memcheck", "racecheck")
NOT_RUN: Json = {"verdict": "not-run"}

_LOG = "sanitizer.log"
_SUMMARY = re.compile(r"^=+ (?:ERROR|RACECHECK) SUMMARY: (\d+) (?:error|hazard)", re.MULTILINE)
_FINDING = re.compile(r"^=+ (?:Invalid |(?:Error|Warning): Race reported)", re.MULTILINE | re.IGNORECASE)
_EXCERPT, _MAX_LOGS = 3000, 8

# Two warps write one shared word with no barrier, then store to the address given.
_CONTROL = """
.version 7.0
.target sm_80
.address_size 64
.visible .entry ENTRY(.param .u64 address)
{
    .shared .align 4 .b32 word;
    .reg .b32 %value;
    .reg .b64 %pointer;
    mov.u32 %value, %tid.x;
    st.volatile.shared.u32 [word], %value;
    ld.volatile.shared.u32 %value, [word];
    ld.param.u64 %pointer, [address];
    st.global.u32 [%pointer], %value;
    ret;
}
"""


def find_program() -> str:
    homes = [os.environ.get("CUDA_HOME"), "/usr/local/cuda"]
    path = os.pathsep.join([*os.get_exec_path(), *(f"{home}/bin" for home in homes if home)])
    program = shutil.which("compute-sanitizer", path=path)
    if program is None:
        raise Refusal("--suite sanitizer needs compute-sanitizer, from the CUDA toolkit, on PATH or in CUDA_HOME")
    return program


def cases_for(tool: str, cases: Sequence[Case]) -> list[Case]:
    """Racecheck takes seconds for what memcheck does at once, so it gets each route's `races` cases alone.

    A route whose selected cases hold none of those, as in a narrowed run, gives it all of them.
    """
    racing = {case.route for case in cases if case.check.endswith(".races")}
    return [case for case in cases if tool != "racecheck" or case.route not in racing or case.check.endswith(".races")]


def control_source(entry: str) -> str:
    return _CONTROL.replace("ENTRY", entry)


def launch_control(setup: tasks.Setup, entry: str, out_of_bounds: bool) -> None:
    """Runs in a worker. The store just past a small tensor also shows that torch's caching allocator is off."""
    import torch

    tensor = torch.zeros(256, dtype=torch.int32, device=setup.device)
    torch.cuda.synchronize(setup.device)
    driver, module, function = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    address = ctypes.c_uint64(tensor.data_ptr() + (tensor.nbytes if out_of_bounds else 0))
    parameters = (ctypes.c_void_p * 1)(ctypes.addressof(address))
    status = (
        driver.cuModuleLoadData(ctypes.byref(module), control_source(entry).encode())
        or driver.cuModuleGetFunction(ctypes.byref(function), module, entry.encode())
        or driver.cuLaunchKernel(function, 1, 1, 1, 64, 1, 1, 0, None, parameters, None)
    )
    if status:
        raise RuntimeError(f"the control kernel did not launch: CUDA error {status}")
    driver.cuCtxSynchronize()  # fails if memcheck stopped the kernel, as it should


class SanitizedRunner(Runner):
    def __init__(self, setup: tasks.Setup, jobs: int, timeout: float, tool: str, entries: Sequence[str]) -> None:
        super().__init__(setup, jobs, timeout)
        self._program, self._tool, self._entries = find_program(), tool, entries
        self._read: dict[Worker, int] = {}
        self._logs: list[str] = []

    def _options(self) -> list[str]:
        # API errors are left to the launcher, which raises them; torch provokes harmless ones as it starts.
        options = ["--tool", self._tool, "--report-api-errors", "no", "--show-backtrace", "device"]
        options += ["--launch-timeout", str(START_SECONDS), "--max-connections", "64"]
        options += ["--print-limit", "0"]  # or a worker's cases would all pass once it had logged 100 findings
        return options + [word for entry in self._entries for word in ("--kernel-name", f"kne={entry}")]

    def new_worker(self) -> Worker:
        environment = self.setup.environment()
        if self._tool == "memcheck":  # it knows only whole allocations, and torch's cache hands out parts of them
            environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
        return Worker(environment, lambda folder: [self._program, *self._options(), "--log-file", str(folder / _LOG)])

    def after_case(self, worker: Worker, result: Result) -> Result:
        log = _log_of(worker)
        found = _FINDING.search(log, self._read.get(worker, 0))
        self._read[worker] = log.rfind("\n") + 1
        return result.failed(f"{self._tool}: {log[found.start() :][:_EXCERPT].lstrip('= ')}") if found else result

    def before_close(self, worker: Worker) -> None:
        worker.finish()
        self._logs.append(_log_of(worker))

    def control(self) -> str | None:
        """Why the tool cannot be trusted, or None if it reported the planted fault."""
        worker, problem = self.new_worker(), ""
        try:
            try:
                worker.call(START_SECONDS, launch_control, self.setup, self._entries[0], self._tool == "memcheck")
            except Fault as fault:
                problem = str(fault)
            worker.finish()
            log = _log_of(worker)
        finally:
            worker.close()
        return None if _FINDING.search(log) else f"{problem}\n{log}".strip()[:_EXCERPT] or "it logged nothing"

    def verdict(self, missed_control: str | None) -> Json:
        """Call it after the `with` block, when every worker's log is whole."""
        summaries = [_SUMMARY.findall(log) for log in self._logs]
        findings = sum(int(count) for counts in summaries for count in counts)
        logs = [log[:_EXCERPT] for log, counts in zip(self._logs, summaries, strict=True) if set(counts) != {"0"}]
        if findings or any(_FINDING.search(log) for log in self._logs):
            verdict = "errors"
        else:
            verdict = "inconclusive" if logs or missed_control or not self._logs else "clean"
        version = subprocess.run([self._program, "--version"], capture_output=True, text=True, check=False).stdout
        return {
            "verdict": verdict,
            "findings": findings,
            "control_caught": missed_control is None,
            "version": version.strip().rpartition("\n")[2],
            "options": self._options(),
            "processes": len(self._logs),
            "logs": ([f"The control was not caught: {missed_control}"] if missed_control else []) + logs[:_MAX_LOGS],
        }


def _log_of(worker: Worker) -> str:
    file = worker.folder / _LOG
    return file.read_text(errors="replace") if file.exists() else ""
