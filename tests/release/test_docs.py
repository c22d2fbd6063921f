"""Checks the manual's links, commands and examples against the code."""

import ast
import importlib.util
import io
import json
import re
import tomllib
from itertools import pairwise
from urllib.parse import unquote, urlsplit

import pytest
import typer
import yaml

from llm_cli.main import app
from llm_cli.rendering import render_services
from llm_core.settings import read_settings
from llm_operator.config import OperatorConfig
from llm_operator.kube.kinds import LLM_SERVICE
from tests.operator.manifest_builders import API_KEYS, build_llm_service
from tests.release.manual import PAGES, get_anchors, get_code_blocks, get_commands, get_links
from tests.support.binaries import ensure_binary
from tests.support.paths import CHART_DIRECTORY, REPOSITORY_ROOT
from tests.support.shell import run_command

SOURCES = {"cfs", "goosefs", "pvc", "hostPath", "huggingface", "s3", "modelscope", "oci"}
SPEC = yaml.safe_load((REPOSITORY_ROOT / "crds/llmservices.yaml").read_text())["spec"]["versions"][
    0
]["schema"]
SPEC_FIELDS = SPEC["openAPIV3Schema"]["properties"]["spec"]["properties"].keys()
CLI = typer.main.get_command(app)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def render_chart(*values, stdin=""):
    run_command(
        ensure_binary("helm"),
        "template",
        CHART_DIRECTORY,
        "--set=registry=any.example",
        *values,
        stdin=stdin,
    )


def parse_services(block):
    """Return the services that a YAML block describes, or None if it holds chart values."""
    documents = list(yaml.safe_load_all(block))
    first = documents[0]
    if "kind" in first:
        return [each for each in documents if LLM_SERVICE.group in each["apiVersion"]]
    if first.keys() & SOURCES:  # these are alternatives, so a key may repeat
        return [
            build_llm_service(model=yaml.safe_load(one)) for one in re.split(r"\n(?=\w)", block)
        ]
    spec = first.get("spec", first)
    if spec.keys() <= SPEC_FIELDS:
        return [build_llm_service(**{"apiKeys": API_KEYS} | spec)]
    return None


def check_command(words):
    match words:
        case ["run", *args] | ["llmservice", "serve", *args]:
            read_settings(args, {})
        case ["llmservice", name, *args] | ["kubectl", "llm", name, *args]:
            command = CLI.commands[name] if name != "--help" else CLI
            context = command.context_class(command)
            given, _, _ = command.make_parser(context).parse_args(args)
            if name == "inspect":  # it leaves what follows the path to the runtime's parser
                read_settings(list(given.get("args") or ())[1:], {})
        case ["helm", "upgrade" | "install", *args]:
            render_chart(*(f"--set={value}" for flag, value in pairwise(args) if flag == "--set"))
        case ["make", *args]:
            rules = "".join(
                (REPOSITORY_ROOT / name).read_text() for name in ("Makefile", "images/images.mk")
            )
            for target in (word for word in args if "=" not in word):
                assert re.search(rf"(?m)^{target}:", rules), target
        case ["python" | "python3", "-m", module, *_] if not module.startswith("vllm"):
            assert importlib.util.find_spec(module), module
        case ["pytest", *args]:
            for path in (word for word in args if "/" in word):
                assert (REPOSITORY_ROOT / path.partition("::")[0]).exists(), path


@each_page
def test_links_resolve(page):
    for link in map(urlsplit, get_links(page)):
        if not link.scheme:
            target = page.parent / unquote(link.path) if link.path else page
            assert target.exists(), link.path
            assert not link.fragment or link.fragment in get_anchors(target), link.geturl()


def test_every_page_is_linked():
    linked = {
        (page.parent / urlsplit(link).path).resolve() for page in PAGES for link in get_links(page)
    }
    assert set(PAGES[1:]) - linked == set()


def test_architecture_lists_every_subpackage_with_an_existing_file():
    text = (REPOSITORY_ROOT / "docs/internals/architecture.md").read_text()
    sections = re.findall(r"(?ms)^## (\w+/llm_\w+)$(.*?)(?=^## )", text)
    assert {REPOSITORY_ROOT / name for name, _ in sections} == {*REPOSITORY_ROOT.glob("*/llm_*")}
    for name, table in sections:
        package = REPOSITORY_ROOT / name
        rows = dict(re.findall(r"(?m)^\| `(\S+)/` \|.*\| `(\S+)` \|$", table))
        assert {path.parent.name for path in package.glob("*/__init__.py")} <= rows.keys()
        assert [row for row in rows.items() if not package.joinpath(*row).exists()] == []


@each_page
def test_manifests_and_chart_values_are_accepted(page):
    for block in get_code_blocks(page, "yaml"):
        if (services := parse_services(block)) is None:
            render_chart("--values=-", stdin=block)
        for service in services or ():
            assert (
                render_services(io.BytesIO(json.dumps(service).encode()), OperatorConfig()).errors
                == []
            ), block


@each_page
def test_commands_use_existing_flags(page):
    for words in get_commands(page):
        check_command(words)


@each_page
def test_other_examples_parse(page):
    for language, parse in {"json": json.loads, "python": ast.parse, "toml": tomllib.loads}.items():
        for block in get_code_blocks(page, language):
            assert parse(block)


@pytest.mark.parametrize(
    "command",
    [
        "run --quantisation ifq",
        "llmservice status --wide",
        "kubectl llm stats",
        "llmservice inspect /model --gpu A10 --quantization int8",
        "helm upgrade --set operator.replica=1",
        "make deploy",
    ],
)
def test_check_command_rejects_invalid_command(command):
    with pytest.raises(Exception, match=r"quantisation|wide|stats|int8|replica|deploy"):
        check_command(command.split())
