"""The manual: its Python runs, its links resolve and its commands parse. docs_pages.py lists the markers."""

import multiprocessing
import os
import re
import shlex
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import torch

from ssd_qualify.cli import parser
from tests.docs import docs_pages
from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *sorted(ROOT.glob("[be]*/README.md"))]
MOST_WORDS = 24_000
AVAILABLE = {
    "gpu": torch.cuda.is_available(),
    "process group": torch.distributed.is_available(),
    "hub": bool(os.environ.get("SSD_KERNELS_TEST_HUB")),
}


def label(value):
    return str(value.relative_to(ROOT)) if isinstance(value, Path) else " and ".join(sorted(value)) or "cpu"


def runs():
    for page in PAGES:
        needed = {block.needs for block in docs_pages.python_blocks(page) if block.is_example}
        for needs in sorted(needed, key=sorted):
            yield pytest.param(page, needs, marks=[pytest.mark.gpu] if "gpu" in needs else [])


each_page = pytest.mark.parametrize("page", PAGES, ids=label)


def run_page(page, needs, variant, folder):
    """In a process of its own, since an example may switch transformers over or start a process group."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "kernels"])
    with ProcessPoolExecutor(1, context) as pool:
        pool.submit(docs_pages.run, page, needs, variant, folder).result()


@pytest.mark.parametrize(("page", "needs"), list(runs()), ids=label)
def test_the_examples_run(page, needs, request, tmp_path):
    if missing := [need for need in needs if not AVAILABLE[need]]:
        lines = [str(block.line) for block in docs_pages.python_blocks(page) if block.needs == needs]
        pytest.skip(f"{label(page)}, line {', '.join(lines)}: needs a {' and a '.join(missing)}")
    run_page(page, needs, Path(request.getfixturevalue("k" if "gpu" in needs else "cpu").__file__).parent, tmp_path)


@each_page
def test_every_block_compiles_or_shows_real_signatures(page, cpu):
    for block in docs_pages.python_blocks(page):
        if block.marker == "signature":
            for name, shown, real in docs_pages.signatures(cpu, block):
                assert shown == real, name
        else:
            assert block.marker in ("", "file") or set() < block.needs <= AVAILABLE.keys(), block.marker
            docs_pages.compiled(page, block)


def broken_links(page):
    for link in docs_pages.links(page):
        parts = urlsplit(link)
        target = page.parent / unquote(parts.path) if parts.path else page
        if parts.scheme:
            continue
        if not target.exists() or (parts.fragment and unquote(parts.fragment) not in docs_pages.anchors(target)):
            yield link


def bad_commands(page, capsys):
    targets = re.search(r"^\.PHONY:(.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1].split()
    for line, _ in docs_pages.commands(page, "make"):
        if any(word not in targets for word in shlex.split(line) if "=" not in word and word[0] != "-"):
            yield f"make {line}"
    for line, whole in docs_pages.commands(page, "ssd-qualify|python -m ssd_qualify"):
        try:
            parser().parse_args(shlex.split(re.sub(r"[][]", "", line)))
        except SystemExit as stop:
            complaint = "".join(capsys.readouterr().err.splitlines()[-1:])
            # Prose may name a command without its arguments, or put a word in capitals for a value.
            if stop.code and (whole or not re.search(r"are required|'[A-Z]+'", complaint)):
                yield f"{line}: {complaint}"


@each_page
def test_links_and_anchors_resolve(page):
    assert not list(broken_links(page))


@each_page
def test_commands_parse(page, capsys):
    assert not list(bad_commands(page, capsys))


@each_page
def test_the_evidence_that_a_page_names_exists(page):
    assert all((ROOT / name).is_file() for name in re.findall(r"docs/evidence/[\w./-]*\w", page.read_text()))


def missing_paths(page):
    """A page may name a file from the root of the repository, of the package or of the harness, or beside itself."""
    roots = ROOT, ROOT / "torch-ext/ssd_kernels", ROOT / "harness/ssd_qualify", page.parent
    for token in docs_pages.tokens(page):
        is_path = token.type == "code_inline" and re.fullmatch(r"[\w.-]+(/[\w.-]+)+\.(py|cuh?|yml|lock)", token.content)
        if is_path and not any((root / token.content).is_file() for root in roots):
            yield token.content


@each_page
def test_the_source_files_that_a_page_names_exist(page):
    assert not list(missing_paths(page))


def test_the_manual_is_within_its_budget():
    """Words are counted as `wc -w` counts them."""
    assert f"{MOST_WORDS:,} words" in (ROOT / "docs/build.md").read_text()
    assert sum(len(page.read_text().split()) for page in PAGES) < MOST_WORDS


def test_the_commands_of_the_workflows_parse(tmp_path, capsys):
    page = tmp_path / "workflows.md"
    page.write_text("".join(f"```\n{file.read_text()}```\n" for file in ROOT.glob(".github/workflows/*.yml")))
    assert any("--nar-hash" in line for line, _ in docs_pages.commands(page, "ssd-qualify"))
    assert not list(bad_commands(page, capsys))


def test_mistakes_in_a_page_are_found(tmp_path, capsys, cpu):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `title`\n[1](#a-title) [2](#b) [3](gone.md) `make tests` `ssd-qualify verify` `ssd-qualify run --fast`\n"
        "`nix/gone.py` `nix/assemble.py`\n"
        "```sh\nmake test ARGS='-k scan'\nssd-qualify verify\n```\n"
        "```python\nvalue = 0\n```\n<!-- needs: gpu -->\n```python\nvalue = 1\n```\n```python\n1 / value\n```\n"
    )
    assert list(broken_links(page)) == ["#b", "gone.md"]
    assert list(missing_paths(page)) == ["nix/gone.py"]
    assert [text.partition(":")[0] for text in bad_commands(page, capsys)] == ["make tests", "run --fast", "verify"]
    with pytest.raises(ZeroDivisionError):
        run_page(page, frozenset(), Path(cpu.__file__).parent, tmp_path)
