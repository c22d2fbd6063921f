import io
import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from llm_cli.main import app
from llm_cli.rendering import render_services
from llm_cli.yaml_io import dump_documents
from llm_core.errors import LLMServiceError
from llm_operator.config import OperatorConfig
from tests.support.llmservices import build_pool
from tests.support.paths import REPOSITORY_ROOT

SERVICE = """\
apiVersion: llmservice.dev/v1alpha1
kind: LLMService
metadata:
  name: chat
spec:
  model:
    pvc: {claimName: models}
    path: /模型/7b
  gpu: {type: A10, count: 1}
"""
SECRET = "apiVersion: v1\nkind: Secret\nmetadata: {name: keys}\nstringData: {key: hunter2}\n"
ALIAS_BOMB = "a: &a [x, x]\n" + "".join(
    f"{new}: &{new} [{f'*{old},' * 9}]\n"
    for old, new in zip("abcdefghij", "bcdefghijk", strict=True)
)


def run_render(content, *flags):
    result = CliRunner().invoke(app, ["render", "-", *flags], input=content)
    if not isinstance(result.exception, LLMServiceError | SystemExit | None):
        raise result.exception
    return result


def render_objects(content, *flags):
    result = run_render(content, *flags)
    assert result.exit_code == 0, (result.stderr, result.exception)
    return list(yaml.safe_load_all(result.stdout))


def test_render_prints_child_objects():
    objects = render_objects(
        SERVICE + "  autoscaling: {minReplicas: 2, maxReplicas: 3}\n", "-n", "team"
    )
    assert {manifest["metadata"]["namespace"] for manifest in objects} == {"team"}
    assert {"ServiceAccount", "Role", "RoleBinding", "Lease"} <= {
        manifest["kind"] for manifest in objects
    }
    model, routers = (manifest["spec"] for manifest in objects if manifest["kind"] == "Deployment")
    (container,) = model["template"]["spec"]["containers"]
    assert (model["replicas"], container["volumeMounts"][0]["subPath"]) == (2, "模型/7b")
    selectors = [
        manifest["spec"]["selector"] for manifest in objects if manifest["kind"] == "Service"
    ]
    assert selectors[-1] == routers["selector"]["matchLabels"]


@pytest.mark.parametrize(
    "example", sorted(Path(__file__).parents[3].glob("examples/*.yaml")), ids=str
)
def test_render_accepts_every_example(example):
    assert render_objects(example.read_bytes())


@pytest.mark.parametrize(
    "content",
    [
        SERVICE.replace("\n", "\r\n"),
        SERVICE.encode("utf-8-sig"),
        SERVICE.encode("utf-16"),
        f"# Source: chart\n---\n---\n{SERVICE}---\n# nothing\n",
        f"{SECRET}---\n{SERVICE}",
        SERVICE + "  env:\nstatus: {phase: Unheard}\n",
        SERVICE.replace("gpu: {type: A10,", "gpu: {<<: {type: A10, count: 4},"),
        SERVICE.replace("  name: chat", "  name: chat\n  annotations: {made: 2030-01-01}"),
        yaml.dump({"apiVersion": "v1", "kind": "List", "items": [yaml.safe_load(SERVICE)]}),
    ],
    ids=["crlf", "bom", "utf-16", "separators", "others", "nulls", "merge", "date", "list"],
)
def test_render_gives_same_objects_for_equivalent_yaml(content):
    assert render_objects(content) == render_objects(SERVICE)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "contains no LLMService"),
        ("just words", "document 1: expected `apiVersion"),
        (SERVICE.replace("LLMService", "LlmService"), "`kind: LLMService`"),
        (SERVICE.replace("  gpu", "\tgpu"), "indent with spaces, not tabs"),
        (f"```yaml\n{SERVICE}```", "remove the ``` lines"),
        (SERVICE.replace("kind: ", "kind:\xa0"), "no-break spaces"),
        (SERVICE.replace("kind: ", "kind："), "full-width colon"),
        (SERVICE.replace("  gpu", "gpu"), "gpu is not a top-level field; is it indented"),
        (SERVICE + "  gpu: {}\n", "line 10, column 3: duplicate key gpu"),
        (SERVICE + SERVICE, "line 10, column 1: duplicate key apiVersion"),
        (f"{SERVICE}---\n{SERVICE}", "LLMService chat: duplicate metadata.name"),
        (SERVICE.encode("gbk"), "save it as UTF-8"),
        (SERVICE.replace("count: 1", 'count: "1"'), "spec.gpu.count"),
        (SERVICE.replace("claimName", "claim_name"), "spec.model.pvc.claim"),
        (SERVICE + "  env: [{name: TP, value: 1}]", "to make it a string"),
        (SERVICE + "  env: [{name: TP, value: '2'}]", "needs 2 GPUs"),
        (SERVICE + "  env: [{name: A}, {name: A}]", "spec.env: duplicate name A"),
        (
            SERVICE + "  router: {limits: {keys: [&key {name: a, tokensPerMinute: 1}, *key]}}",
            "spec.router.limits.keys: duplicate name a",
        ),
        (SERVICE.replace("chat", "7b"), "the name becomes a Service's"),
        (SERVICE + "  replicas: " + "9" * 5000, "a value cannot be read"),
        (SERVICE + "  args: !!set {a}", "a value that JSON cannot"),
        ("[" * 65 + "]" * 65, "nested more than 64 deep"),
        ("[" * 100_000, "nest"),
        (ALIAS_BOMB, "after alias expansion"),
        ("&a [*a]", "after alias expansion"),
        ("#" * 5 * 2**20, "over 4 MiB"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_render_reports_invalid_input_and_prints_no_objects(content, message):
    result = run_render(content)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in f"{result.stderr}{result.exception}"


def test_render_reports_every_error_and_warning_without_secret_values():
    invalid_services = [
        SERVICE.replace("chat", name) + "  replicas: -1\n" for name in ("one", "two")
    ]
    typo = SERVICE + "  env: [{name: QUANTIZATON, value: ifq}]\n"
    errors = run_render("---\n".join([*invalid_services, typo, SECRET])).stderr
    for expected in ("LLMService one: spec.replicas", "LLMService two:", "QUANTIZATON", "keys"):
        assert expected in errors
    assert "hunter2" not in errors


@given(st.text(st.characters(codec="utf-8")) | st.sampled_from(["on", "a: b", "a #b", "null"]))
def test_dump_documents_round_trips_strings(text):
    assert yaml.safe_load(dump_documents([{"value": text}])) == {"value": text}


@pytest.mark.parametrize("text", ["y", "N", "1e3", "0o7"])
def test_dump_documents_quotes_strings_that_kubectl_parses_as_other_types(text):
    assert f'"{text}"' in dump_documents([{"value": text}])


def test_pool_has_the_pods_and_its_services_have_none():
    with (REPOSITORY_ROOT / "examples/pool.yaml").open("rb") as file:
        result = render_services(file, OperatorConfig())
    kinds = [manifest["kind"] for manifest in result.objects]
    assert (kinds.count("Deployment"), kinds.count("PersistentVolume")) == (2, 1)
    assert kinds[-6:] == 2 * ["Service", "Role", "RoleBinding"]
    assert [item["metadata"]["name"] for item in result.objects[-6::3]] == ["support", "sql"]
    # An A10 service requests 25,076 MiB, and a pool as much again for its cache of models.
    container = result.objects[kinds.index("Deployment")]["spec"]["template"]["spec"]["containers"][
        0
    ]
    assert container["resources"]["limits"]["memory"] == "50152Mi"


@pytest.mark.parametrize("variable", ["OPENAI_API_KEYS", "MODEL_REPOSITORY", "MODEL_ID"])
def test_pool_rejects_variable_by_name(variable):
    storage, env = {"pvc": {"claimName": "models"}}, [{"name": variable, "value": "/a"}]
    file = io.BytesIO(json.dumps(build_pool("a10", storage=storage, env=env)).encode())
    (error,) = render_services(file, OperatorConfig()).errors
    assert error.startswith("LLMPool a10: spec.env: ")
    assert variable in error
