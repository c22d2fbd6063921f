"""Real coding agents, configured as in the guide, with an empty home and only loopback."""

import json
import re

import pytest

from tests.clients.loopback_namespace import run_isolated
from tests.support import scripted_model
from tests.support.binaries import ensure_binary, ensure_npm_binary
from tests.support.gateway import GatewayProcess
from tests.support.paths import REPOSITORY_ROOT


def read_guide_example(heading):
    guide = (REPOSITORY_ROOT / "docs/guides/clients.md").read_text()
    return re.search(rf"## {heading}\n.*?```\w+\n(.*?)```", guide, re.DOTALL)[1]


@pytest.fixture
def run_agent(scripted_runtime, tmp_path):
    """A function that runs an agent in `tmp_path`, and returns its JSON events."""
    (tmp_path / scripted_model.FILE_NAME).write_text(scripted_model.FILE_CONTENT)
    (home := tmp_path / "home").mkdir()

    async def run_agent(name, arguments, config_path, config, url=scripted_runtime.url):
        (home / config_path).parent.mkdir(parents=True)
        (home / config_path).write_text(config)
        environment = {
            "HOME": str(home),
            "PATH": f"{ensure_binary('node').parent}:/usr/bin:/bin",
            "LLMSERVICE_API_KEY": scripted_model.API_KEY,
        }
        command = [ensure_npm_binary(name), *arguments, "What is in the note?"]
        status, stdout, stderr = await run_isolated(command, url, cwd=tmp_path, env=environment)
        assert status == 0, stdout + stderr
        return [json.loads(line) for line in stdout.splitlines()]

    return run_agent


async def run_codex(run_agent, *flags, **options):
    """Return Codex's completed items by type. The namespace replaces its own sandbox."""
    arguments = ["exec", "--json", "--skip-git-repo-check", "--sandbox=danger-full-access", *flags]
    events = await run_agent(
        "codex", arguments, ".codex/config.toml", read_guide_example("Codex"), **options
    )
    assert events[-1]["type"] == "turn.completed"
    assert events[-1]["usage"]["output_tokens"] > 0
    items = [event["item"] for event in events if event["type"] == "item.completed"]
    return {item["type"]: item for item in items}


async def test_codex_runs_command_and_returns_its_output(run_agent):
    items = await run_codex(run_agent)
    assert items["reasoning"]["text"] == scripted_model.REASONING
    assert items["command_execution"]["aggregated_output"] == scripted_model.FILE_CONTENT
    assert items["agent_message"]["text"] == scripted_model.SUCCESS


async def test_codex_applies_patch_with_custom_tool_through_gateway(
    run_agent, scripted_runtime, tmp_path
):
    # Codex offers its custom tool and its tool search only to models whose names it knows.
    async with GatewayProcess(f"--backend=gpt-5.5={scripted_runtime.url}") as gateway:
        items = await run_codex(run_agent, "--model=gpt-5.5", url=gateway.url)
    assert (tmp_path / "copy.txt").read_text() == f'"{scripted_model.FILE_CONTENT}"\n'
    assert items["agent_message"]["text"] == scripted_model.SUCCESS


async def test_opencode_reads_file_and_returns_its_content(run_agent):
    config_path, config = ".config/opencode/opencode.json", read_guide_example("opencode")
    events = await run_agent("opencode", ["run", "--format=json"], config_path, config)
    parts = {event["type"]: event["part"] for event in events}
    assert scripted_model.FILE_CONTENT in parts["tool_use"]["state"]["output"]
    assert parts["text"]["text"] == scripted_model.SUCCESS
