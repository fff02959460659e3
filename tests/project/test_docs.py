"""The tutorials and the docs' code run, quoted output is what is printed, commands parse, and links lead somewhere."""

import linecache
import logging
import re
import shlex
import subprocess
import sys
from collections import Counter
from pathlib import Path
from urllib.parse import unquote

import nbformat
import pytest
from helpers import ROOT
from manual_blocks import FENCED, HEADING, PAGES, anchor_of, arguments_of, blocks_of, markdown_of
from manual_examples import SETUPS, Names, begins_with
from tutorials import TUTORIALS, executed

from ampinspect import cli

NOTEBOOKS = sorted(path for path in (ROOT / "nbs").rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts)
NEEDS_DOWNLOAD = pytest.mark.download("google/flan-t5-small")


@pytest.mark.tutorial
@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "path",
    [pytest.param(path, id=path.stem, marks=[NEEDS_DOWNLOAD] * ("flan-t5" in path.read_text())) for path in TUTORIALS],
)
def test_a_tutorial_runs_and_was_saved_with_its_outputs(path):
    def with_outputs(notebook):
        return {cell.id for cell in notebook.cells if cell.get("outputs")}

    saved = nbformat.read(path, as_version=4)
    assert len(with_outputs(saved)) >= 3 and with_outputs(saved) <= with_outputs(executed(path))
    assert "widgets" not in saved.metadata and not re.search(r"/(tmp|home|root|work)/", path.read_text())


def test_the_readmes_code_runs(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", PAGES[0].read_text(encoding="utf-8"), re.S)
    result = subprocess.run([sys.executable, "-c", "\n".join(blocks)], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "fp16 overflow in" in result.stdout and (tmp_path / "precision.json").is_file()


def anchors_in(path):
    """In a notebook, Jupyter's form counts too."""
    headings = HEADING.findall(FENCED.sub("", markdown_of(path)))
    counts = Counter(map(anchor_of, headings))
    anchors = {f"{anchor}-{n}" if n else anchor for anchor, count in counts.items() for n in range(count)}
    return anchors | {heading.replace("`", "").replace(" ", "-") for heading in headings if path.suffix == ".ipynb"}


def broken_links(path):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", markdown_of(path)))
    for link in re.findall(r"\]\((?![a-z]+:)([^)\s]+)\)", prose):
        name, _, anchor = unquote(link).partition("#")
        target = path.parent / name if name else path
        if not target.exists() or (anchor and target.suffix in (".md", ".ipynb") and anchor not in anchors_in(target)):
            yield f"{path.name}: {link}"


@pytest.mark.parametrize("paths", [PAGES, NOTEBOOKS], ids=["pages", "notebooks"])
def test_links(paths):
    assert paths and [link for path in paths for link in broken_links(path)] == []


def test_a_broken_link_is_noticed(tmp_path):
    (page := tmp_path / "a.md").write_text("# It's `x`\n```sh\n# b\n```\n[1](#its-x) [2](a.md#b) [3](c.md) `f[0](x)`")
    assert list(broken_links(page)) == ["a.md: a.md#b", "a.md: c.md"]


SNIPPETS = list(blocks_of("python", PAGES[1:]))
COMMANDS = list(blocks_of("console", PAGES))
IN_FRAMEWORKS = [block for block in SNIPPETS if block.page.name == "frameworks.md"]


def assert_printed(printed, quoted):
    assert begins_with(printed.splitlines(), quoted.splitlines()), f"Quoted:\n{quoted}\nPrinted:\n{printed}"


@pytest.mark.usefixtures("in_a_new_folder")
@pytest.mark.filterwarnings("ignore:::(transformers|accelerate|lightning|peft|torchao)")
@pytest.mark.parametrize("block", [block for block in SNIPPETS if block not in IN_FRAMEWORKS], ids=str)
@pytest.mark.long
def test_a_snippet_runs_and_prints_what_is_quoted(block, request, monkeypatch, tmp_path, capsys):
    monkeypatch.syspath_prepend(tmp_path)
    if re.search("[Tt]rainer", block.source):
        request.getfixturevalue("fresh_accelerate")
    names = Names(block.page.name, anchor_of(block.heading))
    capsys.readouterr()
    try:
        exec(block.compiled(), names)
    finally:
        sys.modules.pop("fix", None), sys.modules.pop("case_losses", None)
        linecache.clearcache()  # or another test's losses.py would have a namesake
    assert_printed(capsys.readouterr().out, block.output)


def test_every_setup_has_its_snippet():
    places = {place for one in SNIPPETS for place in (one.page.name, f"{one.page.name}#{anchor_of(one.heading)}")}
    assert SETUPS.keys() <= places


def test_the_snippets_that_need_a_framework_are_those_that_its_tests_run():
    """`make test-frameworks` runs the first block under each heading that it names."""
    tests = "".join(path.read_text() for path in (ROOT / "tests/frameworks").glob("*.py"))
    assert sorted(block.heading for block in IN_FRAMEWORKS) == sorted(set(re.findall(r'manual\.run\("(.*?)"', tests)))
    assert all(block.compiled() for block in IN_FRAMEWORKS)


@pytest.mark.usefixtures("in_a_new_folder", "launcher_leaves_no_trace")
@pytest.mark.filterwarnings("ignore:::(transformers|accelerate|torchao)")
@pytest.mark.parametrize("block", COMMANDS, ids=str)
@pytest.mark.long
def test_a_command_prints_what_is_quoted(block, request, capsys):
    command, _, quoted = block.source.partition("\n")
    assert command.startswith("$ ampinspect ") and quoted
    if "trainer" in command:
        request.getfixturevalue("fresh_accelerate")
    arguments = arguments_of(block)
    assert cli.main(arguments) != cli.COULD_NOT_RUN
    printed = capsys.readouterr()
    assert_printed(printed.err if arguments[0] == "run" else printed.out, quoted)


SYMPTOMS = ROOT / "docs/symptoms.md"


def test_each_symptom_has_a_command_of_the_launchers():
    """The test above runs them."""
    launched = {block.heading for block in COMMANDS if block.page == SYMPTOMS and arguments_of(block)[0] == "run"}
    assert launched == set(HEADING.findall(FENCED.sub("", markdown_of(SYMPTOMS)))[1:])


@pytest.mark.usefixtures("in_a_new_folder", "launcher_leaves_no_trace", "fresh_accelerate")
@pytest.mark.filterwarnings("ignore:::(transformers|accelerate|torchao)")
@pytest.mark.parametrize(
    ("heading", "symptom"),
    [
        ('"loss is NaN" in fp16', "nan] loss is not finite"),
        ('"loss is 0.0"', "'grad_norm': '?nan"),
        ('"value cannot be converted', "Half without overflow"),
        ('"probability tensor', "probability tensor contains"),
        ("The loss spikes", r"step 60 loss \d{3}"),
    ],
)
@pytest.mark.long
def test_a_script_has_its_symptom_and_the_fix_cures_it(heading, symptom, capsys):
    (block,) = (block for block in COMMANDS if block.page == SYMPTOMS and block.heading.startswith(heading))
    run, *script = arguments_of(block)
    cli.main([run, *script])
    assert re.search(symptom, "".join(capsys.readouterr()))
    logging.getLogger("ampinspect").handlers = []
    assert cli.main([run, "--out", "patched", "--patch", "ampinspect-out/precision.json", *script]) == 0
    assert not re.search(symptom, "".join(capsys.readouterr()))
    assert not Path("patched/diagnosis.json").exists()


def test_the_manual_is_short():
    """Words are counted as `wc -w` counts them. Thresholds and internals belong in the chapter that has their code."""
    assert sum(len(markdown_of(page).split()) for page in PAGES[1:]) < 18_000


def test_the_readme_links_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)\)", markdown_of(PAGES[0])))
    assert linked == {page.name for page in PAGES[1:]}


@pytest.mark.parametrize(
    ("quoted", "fits"),
    [
        ("Step 3: in a.1 (f.py:20)\n  It is 82,000.", True),
        ("...\n  It is ....", True),
        ("  It is 82,968.", False),
        ("Step 4: ...", False),
        ("Step 3: in a.2 (f.py:20)", False),
        ("Step 3: in a.1 (f.py:21)", False),
        ("...\n  It is 70,000.", False),
    ],
)
def test_a_stale_quotation_is_noticed(quoted, fits):
    assert begins_with(["Step 3: in a.1 (f.py:20)", "  It is 82,968."], quoted.splitlines()) == fits


def test_every_command_parses(capsys):
    lines = [(block, line) for block in blocks_of("sh", PAGES) for line in block.source.splitlines()]
    commands = [(block, words) for block, line in lines if "ampinspect" in (words := shlex.split(line, comments=True))]
    assert len(commands) >= 10
    for block, words in commands:
        try:
            cli._parser().parse_args(words[words.index("ampinspect") + 1 :])
        except SystemExit as ending:
            if ending.code:  # `--help` exits too, with 0
                pytest.fail(f"{block}: {capsys.readouterr().err}")
