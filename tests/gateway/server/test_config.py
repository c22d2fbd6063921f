"""Parsing and validation of the gateway's flags."""

import pytest
from typer.testing import CliRunner

from llm_cli.main import app
from llm_core.errors import SettingError
from llm_gateway.server import runner
from llm_gateway.server.options import load_api_keys, parse_backends, parse_fallbacks


def test_parse_backends_normalizes_urls():
    backends = parse_backends([" org/a = a:1, http://a:1/v1/ ,https://[::1]:2/qwen", "b=b"])
    assert backends == {"org/a": ["http://a:1", "https://[::1]:2/qwen"], "b": ["http://b"]}


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["http://a:1"], "takes NAME=URL"),
        (["http://a:1/?key=secret"], "takes NAME=URL"),
        (["=a:1"], "takes NAME=URL"),
        (["a\nb=a:1"], "takes NAME=URL"),
        (["a=a:1", "a=b:1"], "names a twice"),
        (["a=a:1,"], "like http://HOST:PORT"),
        (["a=ftp://a"], "like http://HOST:PORT"),
        (["a=a:port"], "like http://HOST:PORT"),
        (["a=a:99999"], "like http://HOST:PORT"),
        (["a=a..b"], "like http://HOST:PORT"),
        (["a=http://[::1"], "like http://HOST:PORT"),
        (["a=http://me:secret@a"], "may not hold a password"),
    ],
)
def test_parse_backends_rejects_invalid_value_without_quoting_it(options, expected_message):
    with pytest.raises(SettingError, match=expected_message) as raised:
        parse_backends(options)
    assert "secret" not in str(raised.value)


def test_parse_fallbacks_requires_another_known_backend():
    assert parse_fallbacks(["large=small"], ["large", "small"]) == {"large": "small"}
    with pytest.raises(SettingError, match=r"named smal \(did you mean small"):
        parse_fallbacks(["large=smal"], ["large", "small"])
    with pytest.raises(SettingError, match="fall back to itself"):
        parse_fallbacks(["large=large"], ["large"])


@pytest.mark.parametrize(
    "sources",
    [
        ("", None, {}),
        (" , ", None, {"OPENAI_API_KEYS": "one"}),
        (None, "", {}),
        (None, None, {"OPENAI_API_KEYS": ""}),
        (None, None, {"API_KEYS_DIR": " "}),
        (None, "/no/such/directory", {}),
    ],
)
def test_load_api_keys_rejects_empty_or_unreadable_source(sources):
    with pytest.raises(SettingError):
        load_api_keys(*sources)


def test_load_api_keys_prefers_flag_over_environment():
    keys = load_api_keys("one, two", None, {"OPENAI_API_KEYS": "three"})
    assert [keys.find_owner(b"Bearer " + key) for key in (b"two", b"three")] == ["key-2", None]
    assert load_api_keys(None, None, {"OPENAI_API_KEYS": "three"}).find_owner(b"Bearer three")
    assert not load_api_keys(None, None, {}).is_required


ROUTER_FLAGS = ["--router-for=a", "--pods-service=a-pods"]
HOSTED_FALLBACK_FLAG = (
    '--router-fallback={"name": "b", "hosted": {"api_type": "openai", "api_key": "secret"}}'
)


@pytest.fixture
def configure(tmp_path, monkeypatch):
    """Return a function that parses flags in a pod's environment, without starting a gateway."""
    (tmp_path / "namespace").write_text("team")
    (tmp_path / "hosted.json").write_text('{"gpt": {"api_type": "openai", "api_key": "secret"}}')
    monkeypatch.chdir(tmp_path)
    configs = []
    monkeypatch.setattr(runner, "run_gateway", configs.append)
    environ = {"KUBERNETES_SERVICE_HOST": "::1", "KUBERNETES_SERVICE_PORT": "1", "POD_NAME": None}

    def configure(*args, **environ_overrides):
        command = ["gateway", "--service-account-dir=.", *args]
        result = CliRunner().invoke(
            app, command, env=environ | environ_overrides, catch_exceptions=False
        )
        assert result.exit_code == 0, result.output
        return configs.pop()

    return configure


@pytest.mark.parametrize(
    ("args", "expected_message"),
    [
        ([], "nothing to serve"),
        (["--register=hosted.json", "--host=0.0.0.0"], "cost money"),
        ([*ROUTER_FLAGS, HOSTED_FALLBACK_FLAG, "--host=::"], "cost money"),
        ([*ROUTER_FLAGS, "--shared"], "serves one service"),
        (["--shared", "--api-keys=secret", "--forward-keys"], "tenants would get the keys"),
        (["--shared", "--namespace=a/b"], "--namespace must be a Kubernetes name"),
        (["--shared", "--service-account-dir=none"], "needs automountServiceAccountToken"),
        (["--shared", "--alias=a=b"], "no --backend or hosted model is named b"),
        (["--backend=a=a", "--alias=b=team/c"], "no --backend or hosted model is named team/c"),
        (["--register=hosted.json", "--alias=gpt=gpt"], "a model's name already"),
        (["--register=hosted.json", "--backend=a=a", "--fallback=gpt=a"], "no --backend is named"),
        (["--backend=a=a", "--lease=a"], "--lease requires --router-for"),
        (["--router-for=a"], "--pods-service must be"),
        ([*ROUTER_FLAGS, "--lease=a"], "POD_NAME"),
        ([*ROUTER_FLAGS, '--router-fallback={"name": "b"}'], "either url or hosted"),
        ([*ROUTER_FLAGS, '--router-fallback={"name": "b", "url": "a:secret@b"}'], "password"),
        ([*ROUTER_FLAGS, "--router-fallback=secret"], "--router-fallback: JSON is malformed"),
    ],
)
def test_invalid_flag_combination_is_rejected_with_cause(configure, args, expected_message):
    with pytest.raises(SettingError, match=expected_message) as raised:
        configure(*args)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("access_flag", ["--host=::1", "--api-keys=one", "--allow-anonymous"])
def test_hosted_models_require_loopback_keys_or_allow_anonymous(configure, access_flag):
    config = configure("--host=::", access_flag, "--register-api-endpoint-file=hosted.json")
    assert list(config.catalog.models) == ["gpt"]


def test_router_reads_api_server_address_from_environment(configure):
    assert str(configure(*ROUTER_FLAGS).router.service_account.api_server_url) == "https://[::1]:1"
    with pytest.raises(SettingError, match="outside a cluster, use --backend"):
        configure(*ROUTER_FLAGS, KUBERNETES_SERVICE_HOST=None)
