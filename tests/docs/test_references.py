"""What the manual points to exists, and what exists is in the manual."""

import re

import pytest

from shardmill.cli import commands
from shardmill.schemas.packages import MOUNTED
from shardmill.schemas.spec.model import Spec
from shardmill.transforms.steps import STEPS
from tests.docs.pages import MANUAL, ROOT, read


def resolves(page, link):
    name, _, anchor = link.partition("#")
    target = page.path.parent / name if name else page.path
    return target.exists() and (not anchor or anchor in read(target).anchors)


def options_of(command):
    return {name for option in command.params for name in option.opts}


@pytest.mark.parametrize("name", [*MANUAL, "CONTRIBUTING.md"])
def test_every_relative_link_and_anchor_resolves(name):
    page = MANUAL.get(name) or read(ROOT / name)
    assert [link for link in page.links if "://" not in link and not resolves(page, link)] == []


def test_the_files_and_names_that_the_map_of_the_code_gives_exist():
    sources = [path for folder in ("shardmill", *MOUNTED) for path in (ROOT / folder).rglob("*.py")]
    paths = " ".join([*(f"/{path.relative_to(ROOT)}" for path in sources), "/setup.py"])
    words = set(re.findall(r"\w+", "".join(path.read_text() for path in sources)))
    for span in MANUAL["architecture.md"].code_spans:
        if re.fullmatch(r"[\w/]+(\.py|/)", span):
            assert f"/{span}" in paths
        elif re.fullmatch(r"[\w.]+", span):
            assert set(span.split(".")) <= words


def test_the_readme_links_every_page():
    linked = {link.partition("#")[0] for link in MANUAL["README.md"].links}
    assert {f"docs/{name}" for name in MANUAL if name != "README.md"} - linked == set()


def test_commands_named_in_the_text_have_those_options():
    spans = [span for page in MANUAL.values() for span in page.code_spans]
    calls = [found for span in spans if (found := re.match(r"shardmill ([a-z]+)(.*)", span))]
    assert {call[1] for call in calls} == set(commands.commands)
    for call in calls:
        flags = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", call[2]))
        assert flags <= options_of(commands.commands[call[1]]), call[0]


def test_every_option_spec_key_and_step_is_described():
    def named_in(*names):
        spans = " ".join(span for name in names for span in MANUAL[name].code_spans)
        return set(re.findall(r"[\w-]+", spans))

    options = set().union(*map(options_of, commands.commands.values()))
    long_options = {option for option in options if option.startswith("--")}
    assert long_options - named_in("commands.md", "statistics.md") == set()
    assert set(Spec.model_fields) - named_in("spec.md") == set()
    assert set(STEPS) - named_in("steps.md") == set()


def test_the_map_of_the_code_names_only_files_that_exist():
    sources = [
        path.as_posix()
        for folder in (*MOUNTED, "shardmill")
        for path in (ROOT / folder).rglob("*.py")
    ]
    named = re.findall(
        r"`([a-z_/]+\.py|[a-z][a-z_/]*/)`", (ROOT / "docs" / "architecture.md").read_text()
    )
    assert len(named) > 50
    assert {name for name in named if not any(f"/{name}" in path for path in sources)} == {
        "setup.py"
    }
