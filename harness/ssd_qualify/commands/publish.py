"""Upload a bundle to the kernel hub, with its artifacts and a card."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path

from .. import host
from ..bundle import download, nar, read_every_variant
from ..errors import PASSED, Refusal
from ..evidence import signing, verify
from ..evidence.artifact import FOLDER
from ..evidence.summary import headline
from ..hub import OLDEST_CLIENT, card, sigstore
from ..hub.runs import find_runs
from ..text import dotted, show
from .options import add_trusted_key, path, seconds


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("repo", metavar="REPO", help="OWNER/NAME; it is created if need be")
    parser.add_argument("--bundle", type=path, default="result", metavar="PATH", help="a folder or an export (result)")
    text = "an artifact, or a folder to search for this bundle's; may be repeated (default: qualification)"
    parser.add_argument("--artifact", type=path, action="append", metavar="PATH", help=text)
    add_trusted_key(parser)
    text = "a Sigstore bundle for one variant's metadata.json, to put beside it; may be repeated"
    parser.add_argument("--sigstore", type=path, action="append", default=[], metavar="FILE", help=text)
    parser.add_argument("--private", action="store_true", help="create a private repository, and refuse a public one")
    parser.add_argument("--dry-run", action="store_true", help="print the card and the changes, and write nothing")
    parser.add_argument("--timeout", type=seconds, default=120.0, metavar="SECONDS", help="for an answer (120)")


def execute(given: Namespace) -> int:
    """All that can be refused here is, before the hub hears of it."""
    if host.release_of("huggingface_hub") < OLDEST_CLIENT:
        raise Refusal(f"publishing needs a newer client: `pip install 'huggingface_hub>={dotted(OLDEST_CLIENT)}'`")
    _check_repo(given.repo)
    trusted = signing.read_public_keys(given.trusted_key) if given.trusted_key else {}
    root = download.variants_folder(given.bundle)
    variants = read_every_variant(root)
    tree = download.as_built(root)  # read once, so that the bytes that are hashed are those that are sent
    nar_hash = nar.hash_of(tree)
    runs = find_runs(given.artifact or [_default_place()], nar_hash, trusted)
    files = dict(_files(download.BUILD, tree))
    files.update(sigstore.place([*root.glob(f"torch-*/{download.SIGSTORE}"), *given.sigstore], files))
    for found in runs:
        verify.check_bundle(found.document, root)
        files.update(found.files)
    metadata = next(iter(variants.values())).read_metadata()
    files["README.md"] = card.render(given.repo, metadata, variants, runs).encode()
    if given.dry_run:
        show(files["README.md"].decode())
    show("\n".join([f"NAR hash: {nar_hash}", *(headline(found.document) for found in runs)]))
    return _send(given, f"v{metadata['version']}", files, f"Publish the bundle {nar_hash}")


def _send(given: Namespace, name: str, files: dict[str, bytes], message: str) -> int:
    from huggingface_hub import get_token

    from ..hub.remote import Branch

    branch = Branch(given.repo, name, given.timeout)
    show(f"{len(files)} files, {sum(map(len, files.values())) / 1e6:.1f} MB, for {branch.url}")
    if not get_token():
        if not given.dry_run:
            raise Refusal(
                "there is no token for the hub; run `hf auth login`, or set HF_TOKEN, with one that can write"
            )
        show("Dry run: there is no token, so the hub was not asked what would change.")
        return PASSED
    branch.check_access(given.private)
    if given.dry_run:
        changes = branch.preview(files)
        lines = [*(f"write  {file}" for file in changes.write), *(f"remove {file}" for file in changes.remove)]
        show("\n".join([*lines, f"Dry run: it would write {len(changes.write)} and remove {len(changes.remove)}."]))
        return PASSED
    changes, commit = branch.publish(files, message, given.private)
    done = f"Wrote {len(changes.write)} files and removed {len(changes.remove)}" if changes else "Already published"
    show(f"{done}: {branch.name} is at {commit}.")
    return PASSED


def _check_repo(repo: str) -> None:
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(repo)
    except ValueError as error:
        raise Refusal(f"REPO is {repo!r}, which is not OWNER/NAME: {error}") from error
    if "/" not in repo or repo != repo.strip():
        raise Refusal(f"REPO is {repo!r}, which is not OWNER/NAME, such as my-team/ssd-kernels")


def _default_place() -> Path:
    if not Path(FOLDER).is_dir():
        raise Refusal(
            f"there is no passing artifact: no {FOLDER}/ here; `ssd-qualify run` makes one, or give --artifact"
        )
    return Path(FOLDER)


def _files(place: str, node: nar.Node) -> Iterator[tuple[str, bytes]]:
    if isinstance(node, bytes):
        yield place, node
    elif isinstance(node, dict):
        for name in sorted(node.keys() - {download.BYTECODE}):
            yield from _files(f"{place}/{name}", node[name])
