"""Several runs together: the gate for a release, and the page."""

import html.parser
import itertools
import json
from pathlib import Path

import pytest

from ssd_qualify.evidence import fleet, verify
from tests.support.harness import H100, MI300, edit_json, register, reseal, write_key_pair
from tests.support.paths import RELEASED, ROOT

BOTH = ("--require-qualified", "sm_90a,gfx942")


def run_on(harness, gpu, *words, fails=False):
    harness.gpu = gpu
    route = next(iter(harness.variants[gpu.backend].routes))
    return harness.run(*words, script={f"{route}:*": "wrong"} if fails else None).path


class Page(html.parser.HTMLParser):
    """`seen` is the text that shows before anything is unfolded."""

    def __init__(self, path):
        super().__init__()
        self.seen, self.ids, self.links, self.cells_seen, self._hidden = [], [], set(), 0, 0
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self._hidden += (tag in ("details", "style", "title")) - (tag == "summary")
        self.cells_seen += tag == "td" and not self._hidden
        self.ids += [value for name, value in attributes if name == "id"]
        self.links |= {value for name, value in attributes if name == "href"}

    def handle_endtag(self, tag):
        self._hidden -= (tag in ("details", "style", "title")) - (tag == "summary")

    def handle_data(self, text):
        if text.strip() and not self._hidden:
            self.seen.append(text.strip())


def test_the_gate_opens_only_for_a_qualifying_run_of_each_target(harness):
    hopper, amd = run_on(harness, H100), run_on(harness, MI300)
    for words in (BOTH, ("--require-qualified", "SM_90", "--require-qualified", " hip:gfx942, ")):
        ending = harness("verify", hopper, amd.parent, hopper, *words, "--bundle", harness.entry)
        assert ending.status == 0 and ending.out.splitlines()[-1].startswith("QUALIFIED on sm_90")
    alone = harness("verify", hopper, *BOTH)
    assert alone.status == 1 and alone.out.splitlines()[-1] == "FAILED: gfx942 is not qualified: it was only compiled"
    unknown = harness("verify", hopper, "--require-qualified", "sm_100")
    assert unknown.status == 1 and "no target 'sm_100', only gfx942, sm_90a" in unknown.out
    assert harness("verify", hopper, "--require-qualified", ",").status == 2


@pytest.mark.parametrize("words", [("--suite", "quick"), ("--repeat", 99), ("--ops", "gemm")])
def test_a_lesser_run_verifies_but_does_not_open_the_gate(harness, words):
    run = run_on(harness, H100, *words)
    assert harness("verify", run).status == 0
    ending = harness("verify", run, "--require-qualified", "sm_90a")
    assert ending.status == 1 and "sm_90a is not qualified: it was only executed" in ending.out


def test_recorded_runs_open_the_gate_only_if_they_qualified(harness):
    for run, target, status in (
        (RELEASED / "interpreter.json", "gfx1030", 1),
        (RELEASED / "h100.json.xz", "sm_90a", 1),
        (ROOT / "docs/evidence/full.json.xz", "sm_90a", 0),
    ):
        assert harness("verify", run, "--require-qualified", target).status == status


def test_a_gpu_that_loads_another_targets_code_needs_a_run_on_such_a_gpu():
    hopper = verify.read_artifact(ROOT / "docs/evidence/full.json.xz")

    def on(capability, **changes):
        targets = {**hopper["targets"], "sm_80": {**hopper["targets"]["sm_80"], "status": "executed"}}
        device = {**hopper["device"], "architecture": capability}
        return {**hopper, "target": "sm_80", "targets": targets, "device": device, **changes}

    assert fleet.unmet([hopper, on("8.9")], ["sm_89", "8.9", "sm_80", "9.0"]) == []
    (missing,) = fleet.unmet([hopper, on("8.0")], ["sm_80", "sm_89"])
    assert missing.startswith("no run was on such a GPU, and the bundle has no target 'sm_89'")
    lesser = [on("8.0"), on("8.9", qualified=False)]
    assert fleet.unmet(lesser, ["sm_80", "sm_89"]) == ["sm_89 is not qualified: it was only executed"]


def test_no_pass_makes_up_for_a_failed_run_in_any_order(harness):
    runs = run_on(harness, H100), run_on(harness, MI300), run_on(harness, MI300, "--suite", "quick", fails=True)
    for documents in itertools.permutations(map(verify.read_artifact, runs)):
        assert [(x.target, x.verdict) for x in fleet.standings(documents)] == [
            ("gfx942", "failed"),
            ("sm_90a", "qualified"),
        ]
    assert "gfx942 is not qualified: a run of it failed" in harness("verify", *runs, *BOTH).out
    other = harness("verify", *runs, "--require-qualified", "sm_90a")
    assert other.status == 1 and other.out.splitlines()[-1] == "FAILED: 1 of the 3 runs failed"


def test_runs_of_two_bundles_open_no_gate_and_make_no_page(harness):
    first = run_on(harness, H100)
    (harness.entry / "extra").touch()
    register(harness.entry)
    second = run_on(harness, MI300)
    assert harness("verify", first, second).status == 0
    ending = harness("verify", first, second, *BOTH, "--report", "json")
    report = json.loads(ending.out)
    assert (ending.status, report["status"], report["nar_hash"], report["targets"]) == (1, "fail", None, {})
    assert "speak of 2 bundles" in report["problems"][0]
    assert f"{first}: the artifact speaks of another" in harness("verify", first, second, "--bundle", harness.entry).err
    refused = harness("report", first, second)
    assert refused.status == 2 and "speak of 2 bundles" in refused.err and not Path("qualification.html").exists()


def test_a_partial_run_cannot_be_relabelled_as_qualifying(harness):
    run = run_on(harness, H100, "--routes", harness.routes[0])
    edit_json(run, lambda document: (document.update(qualified=True, partial=False), reseal(document)))
    ending = harness("verify", run, "--require-qualified", "sm_90a")
    assert ending.status == 2 and "did not execute all of its routes" in ending.err


def test_each_artifact_needs_its_own_signature_and_json_says_who_signed(harness):
    runs, (private, public) = (run_on(harness, H100), run_on(harness, MI300)), write_key_pair(harness.root, "key")
    words = "verify", *runs, *BOTH, "--trusted-key", public, "--report", "json"
    for run in runs:
        ending = harness(*words)
        assert (ending.status, ending.out) == (2, "") and f"there is no {run.parent}" in ending.err
        harness("sign", run, "--key", private)
    report = json.loads(harness(*words).out)
    assert (report["status"], report["required"], report["problems"]) == ("pass", ["sm_90a", "gfx942"], [])
    assert report["targets"] == {name: {"verdict": "qualified", "note": ""} for name in ("sm_90a", "gfx942")}
    assert [(run["path"], run["target"], run["signer"]) for run in report["artifacts"]] == [
        (str(run), target, str(public)) for run, target in zip(runs, report["required"], strict=True)
    ]
    for option in ("--signature", "--driver-abi-proof"):
        assert "belongs to one artifact" in harness("verify", *runs, option, public).err


def test_the_page_opens_with_the_verdicts_then_failures_and_folds_what_passed(harness):
    runs = run_on(harness, H100), run_on(harness, MI300, fails=True)
    assert harness("report", *runs, runs[0]).status == 0
    page = Page("qualification.html")
    failed, passed = harness.variants["rocm"].routes
    order = ["gfx942", "failed", "sm_90a", "qualified", "Failures", failed, "Runs"]
    assert sorted(order, key=page.seen.index) == order
    assert [text[:6] for text in page.seen if text.startswith(("FAILED", "QUALIFIED"))] == ["FAILED", "QUALIF"]
    assert not {passed, *harness.routes} & set(page.seen)
    assert len(page.ids) == len(set(page.ids)) and page.links == {f"#{name}" for name in page.ids}


def test_a_full_run_that_passed_shows_only_its_table_of_targets(harness):
    run = ROOT / "docs/evidence/full.json.xz"
    assert harness("report", run, "-o", "page.html").status == 0
    assert Page("page.html").cells_seen == 2 * len(verify.read_artifact(run)["targets"])
