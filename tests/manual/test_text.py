"""What the manual and the commands' help name exists, and what they show is valid."""

import re
import shlex

import click
import pytest

from fedkeel.cli import main
from fedkeel.spec.consortium import Consortium
from fedkeel.spec.documents import read_documents
from fedkeel.spec.loader import parse_federation, validated
from fedkeel.spec.overrides import Override
from fedkeel.spec.site_file import SiteFile
from fedkeel.standing.file import MemberFile
from fedkeel_operator import plugin
from tests.builders import ROOT, manifest
from tests.manual.pages import PAGES, blocks, prose, text

every_page = pytest.mark.parametrize("page", PAGES)
UNMADE = ("operator/__init__.py", "tests/fuzz/findings")
GROUPS = {"fedkeel": main, "kubectl fedkeel": plugin.commands}
SHOWN = {
    f"{prefix} {name}".strip(): command
    for prefix, group in (GROUPS | {"fedkeel site": main.commands["site"]}).items()
    for name, command in {"": group, **group.commands}.items()
    if not command.hidden
}


def parse(line):
    """Return how many of our commands the line has. Raises if one would not be understood."""
    found = re.findall(r"(?:^\s*|\$\()(kubectl fedkeel|fedkeel) ([^|&>#)]*)", line)
    for prefix, rest in found:
        command, words = command_in(prefix, shlex.split(rest))
        command.make_context(command.name, words)
    return len(found)


def command_in(prefix, words):
    """Return the command that the first words name, and the other words."""
    command = GROUPS[prefix]
    while isinstance(command, click.Group) and words:
        command = command.commands[words.pop(0)]
    return command, words


@every_page
def test_every_link_leads_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = target.partition("#")
        path = (ROOT / page).parent / name if name else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
            assert anchor in [re.sub(r"[^-\w]", "", h.lower().replace(" ", "-")) for h in headings], target


def test_the_readme_lists_every_page():
    assert [page for page in PAGES[1:] if f"({page})" not in text("README.md")] == []


@every_page
def test_every_file_and_target_that_is_named_exists(page):
    folders = "tests|benchmarks|tools|docs|charts|spec|codec|aggregation|rounds|operator"
    for path in re.findall(rf"(?<![-\w/.])((?:{folders})/[-\w/.]*\w)", text(page)):
        assert (
            "NAME" in path
            or path in UNMADE
            or any((ROOT / base / path).exists() for base in (".", "runtime/fedkeel"))
        ), path
    for target in re.findall(r"(?:^|`)make ([-\w]+)(?:`|  |$)", text(page), re.MULTILINE):
        assert f"\n{target}:" in text("Makefile"), target


@every_page
def test_every_command_is_understood(page):
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        parse(line)
    # In prose a command may lack its arguments.
    for prefix, rest in re.findall(r"`(kubectl fedkeel|fedkeel) ([a-z][^`]*)`", prose(page)):
        command, _ = command_in(prefix, rest.split())
        flags = {flag for parameter in command.params for flag in parameter.opts}
        assert set(re.findall(r"--[-\w]+", rest)) <= flags
    for setting in re.findall(r"`--set (?!PATH)([^`]+)`", prose(page)):
        Override.parse(shlex.split(setting)[0]).apply(document := manifest(sites=["site"]))
        parse_federation(document)


@every_page
def test_every_manifest_is_valid(page):
    for block in blocks(page, "yaml"):
        (found,) = read_documents(block.encode())
        if "entrypoint" in found or "command" in found:
            validated(SiteFile, found)
        elif found.get("kind") == "Consortium":
            validated(Consortium, found)
        elif "learners" in found:
            validated(MemberFile, found)
        elif "kind" in found:
            parse_federation(found)
        elif not next(iter(found)).startswith("resource.customizations"):
            parse_federation(
                manifest(**{"sites": [{"name": "site", "replicas": 10}]} | found.get("spec", found))
            )


@pytest.mark.parametrize("name", SHOWN)
def test_every_command_has_help_with_an_example_that_is_understood(name):
    shown = SHOWN[name].get_help(click.Context(SHOWN[name], terminal_width=200))
    examples = re.search(r"Examples?\b.*:\n((?: {4}.*\n)+)", shown)[1].splitlines()
    assert [parse(line) for line in examples] == [1] * len(examples)
    assert all(name in line for line in examples)
    assert [p.name for p in SHOWN[name].params if isinstance(p, click.Option) and not p.help] == []
