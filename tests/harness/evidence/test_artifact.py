"""Writing artifacts, and the commands that read them."""

import errno
import html.parser
import json
import os
import signal
from pathlib import Path

import jsonschema
import pytest

from ssd_qualify import host, outputs
from ssd_qualify.bundle import Variant
from ssd_qualify.checks import CHECKS
from ssd_qualify.errors import Refusal
from ssd_qualify.evidence import artifact
from tests.support.harness import edit_json, register, reseal

QUICK = ("--suite", "quick")


@pytest.mark.parametrize("kind", [artifact.QUALIFICATION, artifact.ABI_PROOF])
def test_the_schemas_are_valid(kind):
    jsonschema.Draft202012Validator.check_schema(artifact.schema(kind))


def test_verify_accepts_any_layout_of_the_same_content(harness):
    run = harness.run(*QUICK)
    text = run.path.read_text()
    whole_numbers = json.loads(text, parse_float=lambda word: int(float(word)) if word.endswith(".0") else float(word))
    for data in (
        text.replace("\n", "\r\n").encode(),
        text.encode("utf-8-sig"),
        text.encode("utf-16"),
        json.dumps(json.loads(text), indent="\t", sort_keys=True).encode(),
        json.dumps(whole_numbers, separators=(",", ":")).encode(),
    ):
        run.path.write_bytes(data)
        proof = run.path.with_name("driver_abi_proof.json")
        assert harness("verify", run.path.parent, "--bundle", harness.entry, "--driver-abi-proof", proof).status == 0


def test_verify_refuses_an_edited_artifact(harness):
    run = harness.run(*QUICK, script={f"{harness.routes[0]}:*": "wrong"})
    text = run.path.read_text()
    assert harness("verify", run.path).status == 1
    for edited, cause in (
        (text.replace("H100", "B200"), "do not have its digest"),
        (text.replace('"status": "fail"', '"status": "pass"', 1), "do not have its digest"),
        (text.replace('"qualified": false', '"qualified": true', 1), "breaks its schema"),
        (text.replace('"kernel_source"', '"source"'), "breaks its schema"),
        (text.replace("{", '{"status": "pass",', 1), "repeated"),
        (text.replace('"schema_version": 1', '"schema_version": 2'), "schema version 2"),
        (text[:-20], "not valid JSON"),
        ("[]", "is not a document of"),
    ):
        run.path.write_text(edited)
        ending = harness("verify", run.path)
        assert ending.status == 2 and cause in ending.err


@pytest.mark.parametrize(
    "edit",
    [
        lambda document: document.update(status="pass"),
        lambda document: document["routes"][0]["cases"][0].update(status="pass"),
        lambda document: document["routes"][1]["cases"].reverse(),
        lambda document: document["routes"].pop(0),
    ],
)
def test_a_new_digest_does_not_hide_a_contradiction(harness, edit):
    run = harness.run(*QUICK, script={f"{harness.routes[0]}:*": "wrong"})
    edit_json(run.path, edit)
    edit_json(run.path, reseal)
    ending = harness("verify", run.path)
    assert ending.status == 2 and "was edited" in ending.err


def test_verify_refuses_another_bundle_or_another_runs_proof(harness):
    first = harness.run(*QUICK)
    (harness.entry / "extra").touch()
    register(harness.entry)
    proof = harness.run(*QUICK).path.with_name("driver_abi_proof.json")
    for words, cause in (
        (("--bundle", harness.entry), "another bundle"),
        (("--driver-abi-proof", proof), "another run"),
    ):
        ending = harness("verify", first.path, *words)
        assert ending.status == 2 and cause in ending.err


def test_compare_names_the_routes_that_changed(harness):
    one, other = harness.routes
    first = harness.run()
    same = harness("compare", first.path, harness.run("--routes", one).path)
    assert same.status == 0 and "No common route changed" in same.out and f"Only in the first: {other}" in same.out
    second = harness.run(script={f"{one}:*": "other bits", f"{other}:*": "slow", f"inspect:{other}": "greedy"})
    ending = harness("compare", first.path, second.path, "--report", "json")
    bits, slow = json.loads(ending.out)["changed"]
    assert ending.status == 1
    assert (len(bits["bits"]), bits["time"], bits["resources"]) == (bits["cases_compared"], [], [])
    assert (slow["bits"], slow["time"][0], slow["resources"]) == ([], [10, 20], ["sm_90a registers 32 -> 1000"])
    assert "10 -> 20 (+100%)" in harness("compare", first.path, second.path).out


def test_compare_does_not_pass_runs_with_nothing_in_common(harness):
    assert harness("compare", *(harness.run(*QUICK, "--routes", route).path for route in harness.routes)).status == 2


def test_the_report_is_self_contained_and_keeps_text_as_text(harness):
    run = harness.run(*QUICK, script={f"{harness.routes[0]}:*": "wrong"})
    assert harness("report", run.path).status == 0
    tags, links, texts, parser = set(), [], [], html.parser.HTMLParser()

    def start(tag, attributes):
        tags.add(tag)
        links.extend(value for name, value in attributes if name in ("href", "src"))

    parser.handle_starttag, parser.handle_data = start, texts.append
    parser.feed(run.path.with_suffix(".html").read_text())
    assert not tags & {"b", "script", "link", "img"} and all(link.startswith("#") for link in links)
    assert any("out is <b>off</b>" in text for text in texts)
    assert {*harness.routes, *(case["check"].partition(".")[2] for case in run.cases("pass"))} <= set(texts)
    assert harness("report", run.path).status == 2


def test_checks_lists_every_check_with_its_description(harness):
    assert json.loads(harness("checks", "--report", "json").out) == CHECKS
    assert dict(line.split(maxsplit=1) for line in harness("checks").out.splitlines()[1:]) == CHECKS


def test_routes_lists_the_table(harness):
    names = {name for variant in harness.variants.values() for name in variant.routes}
    assert names <= set(harness("routes", harness.entry).out.split())
    for target in ("sm_90a", "SM_90", "cuda:90"):
        listed = json.loads(harness("routes", harness.entry, "--target", target, "--report", "json").out)
        assert [route["name"] for route in listed] == harness.routes
    harness.assert_refused(harness("routes", harness.entry, "--target", "sm_9"), "has no target")


@pytest.mark.parametrize(
    ("gpu", "capability", "target", "cuda"),
    [
        ("sm_89", "8.9", "sm_80", "12.0"),
        ("8.7", "8.7", "sm_87", "12.0"),
        ("SM_103", "10.3", "sm_100", "12.8"),
        ("sm_110", "11.0", "sm_110", "13.0"),
        ("cuda:121", "12.1", "sm_120", "12.8"),
    ],
)
def test_routes_and_run_know_what_a_gpu_loads(harness, bundle_path, variants, gpu, capability, target, cuda):
    heading = harness("routes", bundle_path, "--target", gpu).out.splitlines()[0]
    assert heading.startswith(f"{target} code loads on") and capability in heading and f"CUDA {cuda}" in heading
    listed = json.loads(harness("routes", bundle_path, "--target", gpu, "--report", "json").out)
    assert [route["name"] for route in listed] == [route["name"] for route in variants["cuda"].routes_on(target)]
    assert host.target_of(host.Gpu("cuda", gpu, capability, 1, 1), variants) == target


def test_a_manifest_that_lists_no_capabilities_serves_its_own_and_sm_80_the_desktops():
    targets = {f"sm_{arch}": {"arch": arch} for arch in ("80", "100")}
    variants = {"cuda": Variant(Path(), "cuda", {"targets": targets})}
    for capability, target in {"8.9": "sm_80", "10.0": "sm_100"}.items():
        assert host.target_of(host.Gpu("cuda", "GPU", capability, 1, 1), variants) == target
    for capability in ("8.7", "10.3"):
        with pytest.raises(Refusal, match="no prebuilt code"):
            host.target_of(host.Gpu("cuda", "GPU", capability, 1, 1), variants)


@pytest.mark.parametrize("command", ["routes", "audit", "run", "export"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda manifest: manifest.update(routes=[]),
        lambda manifest: manifest["targets"].update(sm_90a=None),
        lambda manifest: manifest["targets"]["sm_90a"].update(cuda="twelve"),
        lambda manifest: manifest["targets"]["sm_90a"].update(capabilities=9.0),
        lambda manifest: manifest["routes"].update(new={}),
        lambda manifest: next(iter(manifest["routes"].values()))["objects"]["sm_90a"].pop("sha256"),
    ],
)
def test_a_damaged_manifest_is_refused(harness, command, damage):
    edit_json(harness.entry / "torch-cuda/manifest.json", damage)
    harness.assert_refused(harness(command, harness.entry), "manifest.json is damaged")


def test_a_path_that_starts_with_a_tilde_need_not_name_a_user(harness):
    harness.assert_refused(harness("verify", "~draft.json"), "~draft.json cannot be read")


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["taken"], "never overwritten"),
        (["dangling"], "never overwritten"),
        (["."], "is a folder"),
        (["taken/a"], "cannot be written"),
        (["a", "here/a"], "distinct"),
        (["a", "a/b"], "distinct"),
        (["a" * 256], "longer than"),
    ],
)
def test_bad_output_paths_are_refused(tmp_path, names, cause):
    (tmp_path / "taken").touch()
    (tmp_path / "dangling").symlink_to("nowhere")
    (tmp_path / "here").symlink_to(".")
    with pytest.raises(Refusal, match=cause):
        outputs.check_outputs(*(tmp_path / name for name in names))
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()])
@pytest.mark.parametrize(("call", "number"), [("fsync", 1), ("fsync", 2), ("fsync", 3), ("link", 1), ("link", 2)])
def test_an_error_at_any_step_writes_nothing(tmp_path, monkeypatch, error, call, number):
    real, calls = getattr(os, call), []

    def failing(*arguments):
        calls.append(arguments)
        if len(calls) == number:
            raise error
        return real(*arguments)

    monkeypatch.setattr(os, call, failing)
    with pytest.raises(type(error)):
        outputs.write_outputs({tmp_path / "new/folder/a": [b"a"], tmp_path / "b": [b"b"]})
    assert not any(tmp_path.iterdir())


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_between_the_two_links_waits_for_both(tmp_path, monkeypatch):
    link = os.link
    monkeypatch.setattr(os, "link", lambda *paths: (link(*paths), signal.raise_signal(signal.SIGINT)))
    with pytest.raises(KeyboardInterrupt):
        outputs.write_outputs({tmp_path / "a": [b"a"], tmp_path / "b": [b"b"]})
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a", "b"]


@pytest.mark.parametrize("hard_links", [True, False])
def test_a_file_that_appears_meanwhile_is_kept(tmp_path, monkeypatch, hard_links):
    def no_link(*paths):
        raise OSError(errno.EPERM, "no hard links here")

    if not hard_links:
        monkeypatch.setattr(os, "link", no_link)
    monkeypatch.chdir(tmp_path)
    outputs.write_outputs({Path("b"): [b"mine"]})
    with pytest.raises(Refusal, match="appeared meanwhile"):
        outputs.write_outputs({Path("a"): [b"a"], Path("b"): [b"b"]})
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"b": b"mine"}
