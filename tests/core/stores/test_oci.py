"""The OCI store against a real registry, with artifacts that the ORAS CLI pushes."""

import base64
import hashlib
import json
import subprocess
import tarfile
import time
import uuid
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding

from llm_core.contracts.download import AdapterDownloads
from llm_core.errors import ModelError
from llm_core.model_files.stores.urls import DOCKER_CONFIG_VARIABLE, open_store
from llm_core.model_files.transfer.user_cache import download_to_user_cache
from llm_operator.download_adapters import AdapterDownloader
from tests.core.stores.test_s3 import write_adapter
from tests.support.binaries import ensure_binary
from tests.support.store_servers import REGISTRY_PASSWORD, REGISTRY_USER, build_docker_config

BASIC_CREDENTIALS = base64.b64encode(f"{REGISTRY_USER}:{REGISTRY_PASSWORD}".encode()).decode()
MODELPACK_TYPE = "application/vnd.cncf.model"


@pytest.fixture(scope="module")
def registry(start_registry):
    return start_registry()


@pytest.fixture
def push(registry, model_directory, monkeypatch):
    """Return a function that runs `oras push` in the model's directory, and returns the URL."""
    monkeypatch.setenv(DOCKER_CONFIG_VARIABLE, build_docker_config(registry))
    reference = f"{registry}/team.a/{uuid.uuid4().hex}:v1"

    def push_files(*arguments, cwd=model_directory):
        arguments = arguments or [path.name for path in cwd.iterdir()]
        login = (f"--username={REGISTRY_USER}", f"--password={REGISTRY_PASSWORD}")
        command = [ensure_binary("oras"), "push", "--plain-http", *login, reference, *arguments]
        subprocess.run(command, cwd=cwd, check=True, capture_output=True)
        return f"oci+http://{reference}"

    return push_files


def download(url, revision=None):
    return download_to_user_cache(url, include_code=True, revision=revision)


def test_base_fingerprint_ignores_a_digest_that_only_adds_an_adapter(
    push, model_directory, run_preflight, read_files, tmp_path
):
    def push_tree():
        paths = (path for path in model_directory.rglob("*") if path.is_file())
        return push(*(path.relative_to(model_directory) for path in paths))

    first = run_preflight(url := push_tree())
    adapter_directory = write_adapter(model_directory / "sql")
    second = run_preflight(push_tree())
    (model_directory / "tokenizer.json").write_text("[]")
    (adapter_directory / "notes.txt").write_text("only in the third digest")
    third = run_preflight(push_tree())
    assert first.commit != second.commit
    assert first.base_fingerprint == second.base_fingerprint != third.base_fingerprint

    (output_path := tmp_path / "pod/adapters.json").parent.mkdir()
    AdapterDownloader(url, output_path).sync_adapters(
        AdapterDownloads({"sql": "sql"}, second.commit)
    )
    downloaded_files = read_files(Path(json.loads(output_path.read_text())["sql"]))
    assert set(downloaded_files) == {"adapter_config.json", "adapter_model.safetensors"}


def test_oras_artifact_stays_pinned_after_its_tag_moves(
    push, model_directory, inspect, run_preflight, read_files
):
    url, original_files = push(), read_files(model_directory)
    assert inspect(url) == inspect(model_directory)
    digest = run_preflight(url).commit

    (model_directory / "tokenizer.json").write_text("[]")
    push()
    assert read_files(download(url, digest)) == original_files
    assert read_files(download(f"{url}@{digest}")) == original_files
    assert read_files(download(url)) == read_files(model_directory)


@pytest.mark.parametrize("layer_format", ["raw", "tar"])
def test_modelpack_is_inspected_and_downloaded(
    push, model_directory, inspect, read_files, tmp_path, layer_format
):
    (layers := tmp_path / "layers").mkdir()
    (layers / "docs").write_text("not read")
    arguments, annotations = [f"docs:{MODELPACK_TYPE}.doc.v1.tar+gzip"], {}
    for index, path in enumerate(model_directory.iterdir()):
        layer = layers / str(index)
        if layer_format == "tar":
            with tarfile.open(layer, "w") as archive:
                archive.add(path, f"chat/{path.name}")
        else:
            layer.hardlink_to(path)
        kind = "weight" if path.suffix == ".safetensors" else "weight.config"
        arguments.append(f"{index}:{MODELPACK_TYPE}.{kind}.v1.{layer_format}")
        annotations[str(index)] = {"org.cncf.model.filepath": f"chat/{path.name}"}
    (layers / "annotations").write_text(json.dumps(annotations))
    artifact_type = f"--artifact-type={MODELPACK_TYPE}.manifest.v1+json"
    url = push(artifact_type, "--annotation-file=annotations", *arguments, cwd=layers)
    assert inspect(f"{url}//chat") == inspect(model_directory)
    assert read_files(download(f"{url}//chat")) == read_files(model_directory)
    assert "has no files; its store has models in: chat" in inspect(url).message


@pytest.mark.parametrize("name", ["../escaped.json", "/escaped.json", "a/../../escaped.json"])
@pytest.mark.parametrize("layer_format", ["raw", "tar"])
def test_path_outside_model_directory_is_rejected(push, model_directory, name, layer_format):
    with tarfile.open(model_directory / "layer", "w") as archive:
        archive.addfile(tarfile.TarInfo(name))
    annotations = {"layer": {"org.cncf.model.filepath": name}}
    (model_directory / "annotations").write_text(json.dumps(annotations))
    url = push("--annotation-file=annotations", f"layer:{MODELPACK_TYPE}.weight.v1.{layer_format}")
    with pytest.raises(ModelError, match="invalid path"):
        download(url)


def test_link_in_archive_is_not_listed(push, model_directory):
    link = tarfile.TarInfo("link.json")
    link.type, link.linkname = tarfile.SYMTYPE, "../outside.json"
    with tarfile.open(model_directory / "layer", "w") as archive:
        archive.addfile(link)
        archive.add(model_directory / "config.json", "./config.json")
    listing = open_store(push(f"layer:{MODELPACK_TYPE}.weight.v1.tar")).list_files([""])
    assert [file.path for file in listing.files] == ["config.json"]


def test_compressed_directory_is_rejected_with_the_fix(push, model_directory, inspect):
    report = inspect(push("chat", cwd=model_directory.parent))
    assert report.reason == "BadModelFiles"
    assert "cannot be read in ranges; push uncompressed layers" in report.message


def test_access_errors_name_their_cause(push, registry, inspect, monkeypatch):
    url = push()
    assert "responded with 404" in inspect(url.replace(":v1", ":v2")).message
    assert "plainHttp" in inspect(url.replace("oci+http", "oci")).message
    assert "has the form HOST/REPOSITORY" in inspect("oci://library/chat").message
    for config, expected in {
        build_docker_config(registry, "hunter2"): "responded with 401",
        build_docker_config("other.test"): "responded with 401",  # not this registry's password
        "hunter2": "pull secret or Docker's config.json is not valid",
    }.items():
        monkeypatch.setenv(DOCKER_CONFIG_VARIABLE, config)
        message = inspect(url).message
        assert expected in message
        assert "hunter2" not in message


def test_docker_login_is_used_without_pull_secret(push, registry, inspect, monkeypatch, tmp_path):
    url = push()
    monkeypatch.delenv(DOCKER_CONFIG_VARIABLE)
    (config_path := tmp_path / "home/.docker/config.json").parent.mkdir(parents=True, exist_ok=True)
    config_path.write_text(
        json.dumps({"auths": {f"http://{registry}/v2/": {"auth": BASIC_CREDENTIALS}}})
    )
    assert inspect(url).parameters


def encode_base64url(content):
    return base64.urlsafe_b64encode(content).rstrip(b"=")


def sign_token(authority, claims):
    certificate = x509.load_pem_x509_certificate(authority.cert_pem.bytes())
    chain = [base64.b64encode(certificate.public_bytes(serialization.Encoding.DER)).decode()]
    parts = ({"alg": "RS256", "typ": "JWT", "x5c": chain}, claims)
    payload = b".".join(encode_base64url(json.dumps(part).encode()) for part in parts)
    key = serialization.load_pem_private_key(
        authority.private_key_pem.bytes(), None, unsafe_skip_rsa_key_validation=True
    )
    signature = key.sign(payload, padding.PKCS1v15(), hashes.SHA256())
    return (payload + b"." + encode_base64url(signature)).decode()


def test_rejected_bearer_token_is_renewed(
    push, registry, start_registry, serve_http, monkeypatch, tmp_path
):
    authority, lifetimes = trustme.CA(key_type=trustme.KeyType.RSA), [-3600, 3600]

    def issue_token(request):
        if request.headers["Authorization"] != f"Basic {BASIC_CREDENTIALS}":
            return 401, {}, b""
        _, repository, _ = parse_qs(urlsplit(request.path).query)["scope"][0].split(":")
        access = [{"type": "repository", "name": repository, "actions": ["pull"]}]
        expiry = int(time.time()) + lifetimes.pop(0)
        claims = {"iss": "test", "aud": "test", "exp": expiry, "access": access}
        return 200, {}, json.dumps({"token": sign_token(authority, claims)}).encode()

    authority.cert_pem.write_to_path(bundle := str(tmp_path / "ca.pem"))
    realm = f"http://{serve_http(issue_token)}/token"
    auth = {"realm": realm, "service": "test", "issuer": "test", "rootcertbundle": bundle}
    url, host = push(), start_registry({"token": auth})
    monkeypatch.setenv(DOCKER_CONFIG_VARIABLE, build_docker_config(host))
    store = open_store(url.replace(registry, host))
    with pytest.raises(ModelError, match="responded with 401"):
        store.list_files([""])
    files = store.list_files([""]).filter_directory("")
    assert b"".join(store.read_range(files["tokenizer.json"], 1, 2)) == b"}"


def test_redirect_target_gets_no_credentials_and_its_url_is_not_quoted(serve_http, monkeypatch):
    target_authorizations = []

    def respond_as_target(request):
        target_authorizations.append(request.headers["Authorization"])
        return 401, {"WWW-Authenticate": f'Bearer realm="http://{target}/token"'}, b""

    def respond_as_registry(request):
        if request.headers["Authorization"] != f"Basic {BASIC_CREDENTIALS}":
            return 401, {"WWW-Authenticate": "Basic"}, b""
        return 307, {"Location": f"http://{target}/blob?signature=hunter2"}, b""

    target, host = serve_http(respond_as_target), serve_http(respond_as_registry)
    monkeypatch.setenv(DOCKER_CONFIG_VARIABLE, build_docker_config(host))
    store = open_store(f"oci+http://{host}/chat")
    for _ in range(2):  # the second request starts with the credentials
        with pytest.raises(ModelError, match="responded with 401") as error:
            store.list_files([""])
        assert "hunter2" not in str(error.value)
    assert target_authorizations == [None, None]


@pytest.mark.parametrize(
    ("manifest", "is_pinned", "expected"),
    [
        (b'{"layers": []}', True, "returned the manifest"),
        (b'{"manifests": []}', False, "if it is an index"),
        (b'{"layers": [{"mediaType": "", "size": 1, "digest": "../x"}]}', False, "no valid list"),
        (b" " * (4 * 2**20 + 1), False, "over the 4 MiB limit"),
    ],
    ids=["substituted", "index", "bad-digest", "oversized"],
)
def test_invalid_manifest_is_rejected(serve_http, manifest, is_pinned, expected):
    store = open_store(f"oci+http://{serve_http(lambda _: (200, {}, manifest))}/chat")
    with pytest.raises(ModelError, match=expected):
        store.list_files([""], f"sha256:{hashlib.sha256().hexdigest()}" if is_pinned else None)
