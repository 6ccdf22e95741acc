"""`ssd-qualify publish` against a hub on loopback, and `verify` of what is downloaded from it.

huggingface_hub reads its address once, as it is imported, so each client is a process of its own.
"""

import base64
import contextlib
import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ssd_qualify import host
from ssd_qualify.bundle import download, nar, read_every_variant
from ssd_qualify.errors import Refusal
from ssd_qualify.hub import OLDEST_CLIENT, card, runs, sigstore
from tests.stand_ins.hub import WRITES, Hub
from tests.support.harness import MI300, Ending, edit_json, register, reseal, write_key_pair
from tests.support.paths import ROOT

HARNESS = ROOT / "harness"
REPO = "team/ssd-kernels"
QUICK = ("--suite", "quick")
LOAD = """
import json, sys, kernels, torch
k = kernels.get_kernel(sys.argv[1], version=1, backend="cpu", trust_remote_code=[sys.argv[1]])
print(json.dumps([k.__file__, k.gemm(torch.ones(1, 3), torch.full((3, 2), 2.0)).tolist()]))
"""
FETCH = """
import sys, huggingface_hub as hub
print(hub.snapshot_download(sys.argv[1], repo_type="kernel", revision="v1", allow_patterns="qualification/*"))
"""


@pytest.fixture
def hub():
    with contextlib.closing(Hub()) as hub:
        yield hub


@pytest.fixture
def client(hub, tmp_path):
    def python(*words, **variables):
        environment = {**hub.environment(tmp_path / "hf"), **variables}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(HARNESS), environment.get("PYTHONPATH")]))
        done = subprocess.run([sys.executable, *map(str, words)], env=environment, capture_output=True, text=True)
        assert "Traceback" not in done.stderr, done.stderr
        return Ending(done.returncode, done.stdout, done.stderr)

    return python


@pytest.fixture
def publish(harness, client):
    pytest.importorskip("huggingface_hub", ".".join(map(str, OLDEST_CLIENT)))

    def publish(*words, repo=REPO, **variables):
        return client("-m", "ssd_qualify", "publish", repo, "--bundle", harness.entry, *words, **variables)

    return publish


@pytest.fixture
def passed(harness):
    """A passing run, where `publish` looks by default."""
    assert harness("run", harness.entry, *QUICK, "--jobs", 1).status == 0
    return next(Path("qualification").iterdir())


def sigstore_bundle(signed, path):
    """Only the part that names what was signed. The rest would take Sigstore's servers."""
    digest = base64.b64encode(hashlib.sha256(signed.read_bytes()).digest()).decode()
    path.write_text(json.dumps({"messageSignature": {"messageDigest": {"algorithm": "SHA2_256", "digest": digest}}}))
    return path


def test_a_sigstore_bundle_must_be_the_only_one_of_a_variants_metadata(tmp_path):
    (tmp_path / "metadata.json").write_text("{}")
    files = {"build/torch-cuda/metadata.json": b"{}", "build/torch-cuda/manifest.json": b"[]"}
    good = sigstore_bundle(tmp_path / "metadata.json", tmp_path / "good")
    assert sigstore.place([good, good], files) == {"build/torch-cuda/metadata.json.sigstore": good.read_bytes()}
    (tmp_path / "manifest.json").write_text("[]")
    for data, cause in (
        (sigstore_bundle(tmp_path / "manifest.json", tmp_path / "other").read_bytes(), "something other than"),
        (good.read_bytes() + b"\n", "a second signature"),
        (good.read_text().encode("utf-8-sig"), "not a Sigstore bundle"),
        (good.read_text().encode("utf-16"), "not a Sigstore bundle"),
        (b'{"messageSignature": []}', "not a Sigstore bundle"),
        (b"", "not a Sigstore bundle"),
    ):
        (tmp_path / "bad").write_bytes(data)
        with pytest.raises(Refusal, match=cause):
            sigstore.place([good, tmp_path / "bad"], files)


@pytest.mark.slow
def test_a_published_bundle_loads_and_its_download_verifies(harness, bundle_path, hub, client, publish):
    shutil.rmtree(harness.entry / "torch-cpu")
    shutil.copytree(bundle_path / "torch-cpu", harness.entry / "torch-cpu", copy_function=shutil.copyfile)
    register(harness.entry)
    run, (private, public) = harness.run(), write_key_pair(harness.root, "key")
    harness("sign", run.path, "--key", private)
    signature = sigstore_bundle(harness.entry / "torch-cpu/metadata.json", harness.root / "cpu.sigstore.json")
    ending = publish("--artifact", run.path, "--trusted-key", public, "--private", "--sigstore", signature)
    assert ending.status == 0, ending
    assert (hub.calls.count("commit"), hub.private, list(hub.files(REPO, "main"))) == (1, {REPO}, [".gitattributes"])
    files = dict(hub.files(REPO, "v1"))
    assert files.pop("build/torch-cpu/metadata.json.sigstore") == signature.read_bytes()
    built = [file for file in harness.entry.rglob("*") if file.is_file() and file.name != "__pycache__"]
    assert {path: data for path, data in files.items() if path.startswith("build/")} == {
        f"build/{file.relative_to(harness.entry)}": file.read_bytes() for file in built
    }
    assert "| sm_90a | torch-cuda | 2 | executed and qualified on Stand-in H100 |" in files["README.md"].decode()
    assert "| gfx942 | torch-rocm | 2 | compiled only |" in files["README.md"].decode()

    module, product = json.loads(client("-c", LOAD, REPO).out)
    variant = Path(module).parent
    assert product == [[6, 6]] and Path(module).is_symlink() and os.listdir(variant.parent) == ["torch-cpu"]
    snapshot = Path(client("-c", FETCH, REPO).out.strip())
    (artifact,) = snapshot.glob("qualification/*")
    for place in (variant, variant.parent, snapshot):
        proof = ("--driver-abi-proof", artifact / "driver_abi_proof.json")
        ending = harness("verify", artifact, "--bundle", place, "--trusted-key", public, *proof)
        assert ending.status == 0 and "torch-cpu is that of its bundle" in ending.out and "did not run it" in ending.out
        assert "metadata.json.sigstore was not checked" in ending.out
    with Path(module).open("a") as file:
        file.write("# changed in the cache\n")
    assert "a file was changed" in harness("verify", artifact, "--bundle", variant).err


def test_stale_files_go_and_the_rest_stay_as_the_dry_run_says(hub, publish, passed):
    stale = {"build/torch-xpu/a.py": b"", "build/torch-cuda/old.py": b"", "qualification/old/a.json": b""}
    hub.put(REPO, "main", {})
    hub.put(REPO, "v1", {**stale, "NOTICE": b"mine", "build/torch-cuda/manifest.json": b"{}"})
    other = hub.put(REPO, "v2", stale)
    preview = publish("--dry-run")
    assert preview.status == 0 and "No target is qualified" in preview.out and not WRITES & set(hub.calls)
    said = [line.split() for line in preview.out.splitlines() if line.startswith(("write ", "remove "))]
    assert {path for verb, path in said if verb == "remove"} == stale.keys()
    assert publish().status == 0
    assert hub.files(REPO, "v1").keys() == {"NOTICE", *(path for verb, path in said if verb == "write")}
    assert hub.head(REPO, "v2") == other


@pytest.mark.parametrize(
    ("step", "fault", "commits"),
    [("branch", "lose", 1), ("upload", 400, 1), ("commit", "drop", 2), ("commit", "lose", 1), ("commit", "stall", 2)],
)
def test_a_broken_upload_says_so_and_a_retry_makes_one_commit(hub, publish, passed, step, fault, commits):
    hub.faults[step] = fault
    ending = publish(*("--timeout", 2) * (fault == "stall"))
    assert ending.status == 2 and "safe to run the same command again" in ending.err
    before = hub.files(REPO, "v1")
    again = publish()
    assert again.status == 0 and ("Already published" in again.out) == ((step, fault) == ("commit", "lose"))
    assert before in (hub.files(REPO, "main"), hub.files(REPO, "v1")) and "README.md" in hub.files(REPO, "v1")
    assert (len(hub.commits), hub.calls.count("commit")) == (2, commits)


def test_a_commit_made_meanwhile_is_not_mixed_with(hub, publish, passed):
    theirs = {"build/torch-cuda/theirs.py": b""}
    hub.faults["preupload"] = lambda: hub.put(REPO, "v1", theirs)
    ending = publish()
    assert ending.status == 2 and "someone else committed" in ending.err and hub.files(REPO, "v1") == theirs


def test_a_file_that_the_hub_left_out_is_noticed(hub, publish, passed):
    hub.ignored = ("build/torch-rocm/manifest.json",)
    ending = publish()
    assert ending.status == 2 and hub.ignored[0] in ending.err


@pytest.mark.slow
def test_a_missing_token_or_permission_is_named(hub, publish, passed):
    assert "there is no token" in publish(HF_TOKEN="").err
    assert publish("--dry-run", HF_TOKEN="").status == 0 and not hub.calls
    assert "does not accept the token" in publish(HF_TOKEN="hf_another").err
    hub.faults["create"] = 403
    assert f"may not write to {REPO}" in publish().err
    hub.put(REPO, "main", {})
    assert "exists and is public" in publish("--private").err
    hub.role = "read"
    assert "can only read" in publish("--dry-run").err
    assert len(hub.commits) == 1 and "branch" not in hub.calls


@pytest.mark.slow
def test_a_bundle_without_a_passing_artifact_never_reaches_the_hub(harness, hub, publish):
    def assert_refused(cause, *words, **options):
        ending = publish(*words, **options)
        assert ending.status == 2 and cause in ending.err and not hub.calls, ending

    assert_refused("no passing artifact")
    assert_refused("not OWNER/NAME", repo="ssd-kernels")
    of_another = harness.run(*QUICK)
    (harness.entry / "torch-cpu/extra").touch()
    register(harness.entry)
    assert_refused("no passing artifact", "--artifact", ".")
    assert_refused("speaks of another bundle", "--artifact", of_another.path)
    good = harness.run(*QUICK)
    harness.run(*QUICK, script={"*": "wrong"})
    assert_refused("records a failed run", "--artifact", ".")
    (private, _), (_, trusted) = write_key_pair(harness.root, "other"), write_key_pair(harness.root, "trusted")
    assert_refused("is not signed", "--artifact", good.path, "--trusted-key", trusted)
    harness("sign", good.path, "--key", private)
    assert_refused("no valid signature", "--artifact", good.path, "--trusted-key", trusted)


def test_a_client_that_cannot_commit_is_refused_before_it_creates_anything(harness, hub, publish, passed):
    (harness.root / "old/huggingface_hub-2.2.0.dist-info").mkdir(parents=True)
    (harness.root / "old/huggingface_hub-2.2.0.dist-info/METADATA").write_text("Name: huggingface_hub\nVersion: 2.2.0")
    assert "huggingface_hub>=2.3" in publish(PYTHONPATH=str(harness.root / "old")).err and not hub.calls


def test_the_card_claims_what_each_run_showed_and_keeps_text_as_text(harness):
    markdown = pytest.importorskip("markdown_it")
    name = "A | <b>GPU</b>\n# [x](https://example.org) *y* _z_ `w` \\"
    harness.gpu = host.Gpu("cuda", name, "9.0", 1, 1 << 30)
    harness.run()
    harness.gpu = MI300
    shutil.copytree(harness.run(*QUICK).path.parent, "the same run again")
    found = runs.find_runs([Path()], nar.hash_of(harness.entry), {})
    metadata = json.loads((harness.entry / "torch-cuda/metadata.json").read_bytes())
    text = card.render(REPO, metadata, read_every_variant(harness.entry), found)
    assert len(found) == 2 and "**Qualified on sm_90a.**" in text and "`torch-cpu` is plain PyTorch" in text
    assert "| gfx942 | torch-rocm | 2 | executed on Stand-in MI300X (2 routes), not qualified |" in text
    cells = [
        token.children for token in markdown.MarkdownIt().enable("table").parse(text) if "example" in token.content
    ]
    assert [[(part.type, part.content) for part in cell] for cell in cells] == [
        [("text", f"{before}{name}".replace("\n", " "))] for before in ("executed and qualified on ", "")
    ]


@pytest.fixture
def snapshot(harness):
    """torch-rocm alone, as links into a cache."""
    folder = harness.root / "snapshot/build"
    shutil.copytree(harness.entry / "torch-rocm", folder / "torch-rocm", copy_function=os.symlink)
    return folder


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda variant: (variant / "extra.py").touch(), "a file was changed"),
        (lambda variant: next(variant.rglob("*.hsaco")).unlink(), "a file was changed"),
        (lambda variant: (variant / "lost").symlink_to("nowhere"), "download the variant again"),
        (lambda variant: shutil.copytree(variant, variant.with_name("torch-universal")), "is no variant"),
    ],
)
def test_a_download_that_is_not_the_build_is_refused(harness, passed, snapshot, change, cause):
    assert harness("verify", passed, "--bundle", snapshot).status == 0
    change(snapshot / "torch-rocm")
    ending = harness("verify", passed, "--bundle", snapshot)
    assert ending.status == 2 and cause in ending.err


def test_bytecode_is_counted_in_a_download_and_refused_in_a_build(harness, passed, snapshot):
    for top in (snapshot, harness.entry):
        (top / "torch-rocm/__pycache__").mkdir()
        (top / "torch-rocm/__pycache__/a.cpython-312.pyc").touch()
    ending = harness("verify", passed, "--bundle", snapshot)
    assert ending.status == 0 and "1 files of bytecode" in ending.out
    assert "another bundle" in harness("verify", passed, "--bundle", harness.entry).err


def test_an_artifact_with_no_hash_of_a_variant_needs_them_all(harness, passed, snapshot):
    def as_first_released(document):
        document["software"] = {name: text for name, text in document["software"].items() if "torch-" not in name}
        reseal(document)

    edit_json(passed / "qualification_artifact.json", as_first_released)
    assert "download all of" in harness("verify", passed, "--bundle", snapshot).err
    for name in ("torch-cuda", "torch-cpu"):
        shutil.copytree(harness.entry / name, snapshot / name, copy_function=os.symlink)
    assert "speaks of this bundle" in harness("verify", passed, "--bundle", snapshot.parent).out


def test_a_variants_hash_is_the_nar_hash_of_its_folder_in_the_build(bundle_path):
    for variant in read_every_variant(bundle_path).values():
        assert download.variant_hash(variant.path) == nar.hash_of(variant.path)
