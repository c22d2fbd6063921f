"""The S3 store, and the checks that every store shares, against SeaweedFS."""

import json
import os
import pickle
import subprocess
import sys
import zipfile
from datetime import timedelta
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest

from llm_core.contracts.container import TERMINATION_LOG
from llm_core.contracts.download import PROGRESS_PORT_VARIABLE, AdapterDownloads
from llm_core.errors import ModelError
from llm_core.model_files.fingerprint import parse_mismatch
from llm_core.model_files.stores import s3
from llm_core.model_files.stores.urls import StoreLocation, open_store
from llm_core.model_files.transfer.user_cache import download_to_user_cache
from llm_core.settings import read_settings
from llm_core.sizing import pinning
from llm_core.sizing.report import InspectionReport
from llm_operator import download_adapters
from llm_operator.api.container import EnvVar
from llm_operator.api.env_expansion import expand_env_and_args
from llm_operator.api.status import AdapterSet, PreflightStatus
from llm_operator.config import OperatorConfig
from llm_operator.download_adapters import AdapterDownloader
from llm_operator.manifests.live_adapters import format_adapter_list, get_adapter_capacity
from llm_operator.manifests.pod import build_pod_template
from llm_operator.preflight.job import build_preflight_job
from llm_operator.state.observed import ObservedState
from llm_runtime.model.model_files import find_local_model_files, find_model_files
from tests.operator.manifest_builders import build_llm_service, get_container, parse_service
from tests.support.shell import wait_for
from tests.support.store_servers import S3_CREDENTIALS

SHARD_NAME = "model-00001-of-00001.safetensors"


def write_adapter(directory, hidden_size=256):
    directory.mkdir()
    (directory / "adapter_config.json").write_text('{"r": 4, "base_model_name_or_path": "/none"}')
    tensor = {"dtype": "F16", "shape": [4, hidden_size], "data_offsets": [0, 8 * hidden_size]}
    header = json.dumps({"layers.0.self_attn.q_proj.lora_A.weight": tensor}).encode()
    content = len(header).to_bytes(8, "little") + header + bytes(8 * hidden_size)
    (directory / "adapter_model.safetensors").write_bytes(content)
    return directory


@pytest.fixture
def read_lengths(monkeypatch):
    """The length of each range that the test reads."""
    lengths, read_range = [], s3.S3Store.read_range

    def record_range(store, file, start, stop):
        lengths.append(stop - start)
        return read_range(store, file, start, stop)

    monkeypatch.setattr(s3.S3Store, "read_range", record_range)
    return lengths


def test_inspection_equals_local_one_and_reads_only_headers(
    upload, model_directory, inspect, read_lengths
):
    report = inspect(upload(model_directory))
    assert report.parameters > 10**6
    assert report == inspect(model_directory)
    assert sum(read_lengths) < 2**17 < (model_directory / SHARD_NAME).stat().st_size / 20


def test_inspection_reads_only_pickle_of_bin_file(upload, model_directory, inspect, read_lengths):
    class FloatStorage:
        pass

    class StoragePickler(pickle.Pickler):
        def persistent_id(self, value):
            return ("storage", float, "0", "cpu", 10**6) if value is FloatStorage else None

    for path in model_directory.glob("*safetensors*"):
        path.unlink()
    with zipfile.ZipFile(model_directory / "pytorch_model.bin", "w") as archive:
        with archive.open("archive/data.pkl", "w") as file:
            StoragePickler(file).dump([FloatStorage])
        archive.writestr("archive/data/0", bytes(4 * 10**6))
    assert inspect(upload(model_directory)).parameters == 10**6
    assert sum(read_lengths) < 2**18


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (SHARD_NAME, 10_000, "is cut short"),
        (SHARD_NAME, b"", "broken safetensors header"),
        (SHARD_NAME, None, "is missing"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("config.json", b'{"a": 1,}', "is not valid JSON at line 1"),
    ],
)
def test_broken_file_gets_local_error_with_its_url(
    upload, model_directory, inspect, name, content, expected
):
    path = model_directory / name
    if content is None:
        path.rename(path.with_name("other.safetensors"))
    else:
        path.write_bytes(path.read_bytes()[:content] if isinstance(content, int) else content)
    report = inspect(url := upload(model_directory))
    assert report.reason == "BadModelFiles"
    assert report.message.startswith(f"{url}/{name} ")
    assert expected in report.message


def test_adapter_of_another_model_is_rejected(upload, model_directory, inspect):
    write_adapter(model_directory.with_name("sql"), hidden_size=128)
    url = upload(model_directory.parent)
    report = inspect(f"{url}/chat", f"--adapter=sql={url}/sql")
    assert report.message.startswith(f"{url}/sql was trained on another model")


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("s3://models/absent", "s3://models/absent has no files"),
        ("s3://absent/chat", "404 NoSuchBucket"),
        ("s3://not a bucket", "not a valid bucket name"),
        ("s3://models/../chat", "not a valid directory"),
        ("s3://key:hunter2@models/chat", "cannot contain credentials"),
        ("gs://models/chat", "gs:// is not a model store"),
    ],
)
def test_wrong_url_names_its_cause(upload, model_directory, inspect, url, expected):
    upload(model_directory)
    report = inspect(url)
    assert report.reason == "BadModelFiles"
    assert expected in report.message
    assert "hunter2" not in report.message


def test_unreachable_endpoint_is_not_a_rejection(run_preflight):
    report = run_preflight("s3://models/chat")
    assert (report.fits, report.reason) == (None, "CannotCheck")
    assert "EndpointConnectionError" in report.message


@pytest.mark.parametrize("name", S3_CREDENTIALS)
@pytest.mark.parametrize("value", ["hunter2", "hunter2\nhunter2"])
def test_wrong_credentials_are_not_quoted(
    upload, model_directory, inspect, monkeypatch, name, value
):
    url = upload(model_directory)
    monkeypatch.setenv(name, value)
    report = inspect(url)
    assert report.parameters is None
    assert not any(secret in report.message for secret in ("hunter2", *S3_CREDENTIALS.values()))


def test_credentials_may_end_in_newline(upload, model_directory, inspect, monkeypatch):
    url = upload(model_directory)
    for name, value in S3_CREDENTIALS.items():
        monkeypatch.setenv(name, f"{value}\n")
    assert inspect(url).parameters


def test_without_secret_access_is_anonymous_or_by_workload_identity(
    upload, model_directory, inspect, monkeypatch, serve_http, tmp_path
):
    private_url, public_url = upload(model_directory), upload(model_directory, bucket="public")
    for name in S3_CREDENTIALS:
        monkeypatch.delenv(name)
    assert inspect(public_url).parameters
    assert "403 AccessDenied; check the credentials" in inspect(private_url).message

    def assume_role(request):
        form = parse_qs(request.rfile.read(int(request.headers["Content-Length"])).decode())
        if form["WebIdentityToken"] != ["projected-token"]:
            return 403, {}, b""
        key_id, secret_key = S3_CREDENTIALS.values()
        body = (
            f"<Response><AssumeRoleWithWebIdentityResult><Credentials><AccessKeyId>{key_id}"
            f"</AccessKeyId><SecretAccessKey>{secret_key}</SecretAccessKey><SessionToken/>"
            "<Expiration>2100-01-01T00:00:00Z</Expiration></Credentials>"
            "</AssumeRoleWithWebIdentityResult></Response>"
        )
        return 200, {}, body.encode()

    (tmp_path / "token").write_text("projected-token")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/models")
    monkeypatch.setenv("AWS_ENDPOINT_URL_STS", f"http://{serve_http(assume_role)}")
    assert inspect(private_url).parameters


@pytest.mark.parametrize(
    ("endpoint", "expected"),
    [
        ("cos.ap-guangzhou.myqcloud.com", "models.cos.ap-guangzhou.myqcloud.com/key"),
        ("oss-cn-hangzhou.aliyuncs.com", "models.oss-cn-hangzhou.aliyuncs.com/key"),
        ("minio.storage.svc:9000", "minio.storage.svc:9000/models/key"),
    ],
)
def test_addressing_style_suits_the_endpoint(monkeypatch, endpoint, expected):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"https://{endpoint}")
    parameters = {"Bucket": "models", "Key": "key"}
    url = urlsplit(s3.create_client().generate_presigned_url("get_object", parameters))  # offline
    assert url.netloc + url.path == expected


def test_fingerprint_covers_only_files_that_pods_download(upload, model_directory, run_preflight):
    def upload_file(name):
        (model_directory / name).parent.mkdir(exist_ok=True)
        (model_directory / name).write_text('{"changed": true}')
        return run_preflight(upload(model_directory)).fingerprint

    original = upload_file("README.md")
    assert original == upload_file("notes.md") == upload_file("checkpoint-5/config.json")
    assert len({original, upload_file("tokenizer.json"), upload_file("1_Pooling/config.json")}) == 3


def test_overwritten_object_is_never_read_as_the_listed_one(upload, model_directory):
    store_url, directory = StoreLocation.from_url(upload(model_directory))
    listing = (store := open_store(store_url)).list_files([directory])
    (model_directory / "tokenizer.json").write_text("[]")
    upload(model_directory)
    with pytest.raises(ModelError, match="overwritten after it was listed"):
        list(store.read_range(listing.filter_directory(directory)["tokenizer.json"], 0, 2))
    with pytest.raises(ModelError) as error:
        store.list_files([directory], listing.revision)
    assert parse_mismatch(str(error.value)) == store.list_files([directory]).revision


def test_preflight_rejects_upload_in_progress(upload, model_directory, run_preflight, monkeypatch):
    url = upload(model_directory)
    (model_directory / "tokenizer.json").write_text("[]")
    monkeypatch.setattr(pinning, "_wait_until_settled", lambda _: upload(model_directory))
    assert "is still being written" in run_preflight(url).message


def test_preflight_rejects_partly_overwritten_shards(
    upload, model_directory, run_preflight, tmp_path
):
    store_url, directory = StoreLocation.from_url(url := upload(model_directory))

    def upload_later_shard():
        upload(tmp_path / "next")
        files = open_store(store_url).list_files([directory]).filter_directory(directory)
        write_time = files["second.safetensors"].modified_at
        return write_time > files[SHARD_NAME].modified_at and write_time

    (tmp_path / "next").mkdir()
    (tmp_path / "next/second.safetensors").write_text("x")
    previous_check = wait_for("a later modification time", upload_later_shard)
    assert "partly overwritten: 1 of 2 shards" in run_preflight(url, previous_check).message
    assert run_preflight(url, previous_check - timedelta(hours=1)).fingerprint


def test_directory_over_entry_limit_is_rejected(upload, model_directory, inspect, monkeypatch):
    monkeypatch.setattr(s3, "MAX_FILES", 3)
    assert "has over 3 entries" in inspect(upload(model_directory)).message


def test_run_downloads_each_revision_once(upload, model_directory, read_files, read_lengths):
    adapter_directory = write_adapter(model_directory.with_name("sql"))
    url = upload(model_directory.parent)
    settings = read_settings([f"--model-path={url}/sql", f"--base-model-path={url}/chat"], {})
    assert find_local_model_files(settings) is None
    files = find_model_files(settings, download=True)
    assert read_files(files.base_directory) == read_files(model_directory)
    assert read_files(Path(files.adapters["sql"].path)) == read_files(adapter_directory)

    read_lengths.clear()
    assert find_model_files(settings, download=True) == files
    assert read_lengths == []

    (model_directory / "tokenizer.json").write_text("[]")
    upload(model_directory.parent)
    new_directory = download_to_user_cache(f"{url}/chat", include_code=False)
    assert (new_directory / "tokenizer.json").read_text() == "[]"
    assert (files.base_directory / "tokenizer.json").read_text() == "{}"


def run_container(container, paths):
    command, variables = build_container_command(container, paths)
    return subprocess.run(command, env=variables, capture_output=True, text=True)


def build_container_command(container, paths):
    """Return what the kubelet would run, with each key of `paths` replaced by its value."""
    env = [
        {"name": variable["name"], "value": S3_CREDENTIALS.get(variable["name"], "")}
        if "valueFrom" in variable
        else variable
        for variable in container["env"]
    ]
    variables, args = expand_env_and_args(list(map(EnvVar.model_validate, env)), container["args"])
    for container_path, path in paths.items():
        args = [argument.replace(container_path, str(path)) for argument in args]
    program, *command = container["command"]
    inherited = ("AWS_EC2_METADATA_DISABLED", "HOME", "PYTHONPATH")
    variables |= {name: os.environ.get(name, "") for name in inherited}
    variables.pop(PROGRESS_PORT_VARIABLE, None)
    return [Path(sys.executable).with_name(program), *command, *args], variables


def test_generated_containers_check_and_download_the_same_files(
    upload, s3_endpoint, model_directory, read_files, tmp_path
):
    adapter_directory = write_adapter(model_directory.with_name("sql"))
    write_adapter(model_directory.with_name("tuned"))
    prefix = StoreLocation.from_url(upload(model_directory.parent)).directory
    model = {
        "s3": {"bucket": "models", "endpoint": s3_endpoint, "secretName": "s3"},
        "path": f"/{prefix}/tuned/",
        "basePath": f"{prefix}/chat",
        "adapters": [{"name": "sql", "path": f"{prefix}/sql"}],
    }
    service, config = parse_service(build_llm_service(model=model)), OperatorConfig()
    job = build_preflight_job(service, config, ObservedState())
    result = run_container(get_container(job), {TERMINATION_LOG: tmp_path / "report"})
    assert result.returncode == 0, result.stderr
    report = InspectionReport.model_validate_json((tmp_path / "report").read_text())
    assert (report.adapters, report.has_unpinned_files) == (2, None), report.message

    preflight = PreflightStatus(
        spec_hash="", fits="True", reason="", message="", since="", fingerprint=report.fingerprint
    )
    (download,) = build_pod_template(service, config, preflight=preflight)["spec"]["initContainers"]
    result = run_container(download, {"/data/source": tmp_path / "pod"})
    assert result.returncode == 0, result.stderr
    assert read_files(tmp_path / "pod" / prefix / "chat") == read_files(model_directory)
    assert read_files(tmp_path / "pod" / prefix / "sql") == read_files(adapter_directory)

    (adapter_directory / "adapter_config.json").write_text('{"r": 8}')
    upload(model_directory.parent)
    assert parse_mismatch(run_container(download, {"/data/source": tmp_path / "pod"}).stderr)

    # With live adapters, the pod is pinned to the base model alone, and a sidecar gets the rest.
    changes = {"base_fingerprint": report.base_fingerprint, "lora_rank": report.lora_rank}
    template = build_pod_template(service, config, preflight=preflight.model_copy(update=changes))
    (download,), (model_container, sidecar) = map(
        template["spec"].get, ("initContainers", "containers")
    )
    assert run_container(download, {"/data/source": tmp_path / "live"}).returncode == 0
    assert "secretKeyRef" not in json.dumps(model_container)
    adapter_set = AdapterSet(key="", paths={"sql": f"/{prefix}/sql/"})
    list_text = format_adapter_list(adapter_set, get_adapter_capacity(template))
    (tmp_path / "adapters.json").write_text(list_text)
    (output_path := tmp_path / "adapters/adapters.json").parent.mkdir()
    paths = {"/etc/llmservice/adapters": tmp_path, "/data/adapter-source": output_path.parent}
    command, variables = build_container_command(sidecar, paths)
    with subprocess.Popen(command, env=variables) as process:
        try:
            text = wait_for("the list", lambda: output_path.exists() and output_path.read_text())
        finally:
            process.terminate()
    assert read_files(Path(json.loads(text)["sql"])) == read_files(adapter_directory)


def test_sidecar_follows_overwritten_adapters_and_keeps_the_last_valid_copy(upload, tmp_path):
    adapter_directory = write_adapter(tmp_path / "sql")
    path = StoreLocation.from_url(upload(adapter_directory)).directory
    (output_path := tmp_path / "pod/adapters.json").parent.mkdir()
    downloader = AdapterDownloader("s3://models", output_path)

    def sync_config(config_text):
        (adapter_directory / "adapter_config.json").write_text(config_text)
        upload(adapter_directory)
        downloader.sync_adapters(AdapterDownloads({"sql": path, "missing": "absent"}))
        directories = json.loads(output_path.read_text())
        assert not Path(directories["missing"]).exists()
        return Path(directories["sql"], "adapter_config.json").read_text()

    assert sync_config('{"r": 4}') == sync_config("{truncated") == '{"r": 4}'
    for config_text in ('{"r": 5}', '{"r": 6}'):
        assert sync_config(config_text) == config_text
    assert len(list(output_path.parent.rglob("adapter_config.json"))) == 2


def test_sidecar_lists_a_new_name_before_it_downloads_the_adapter(upload, tmp_path, monkeypatch):
    path = StoreLocation.from_url(upload(write_adapter(tmp_path / "sql"))).directory
    (output_path := tmp_path / "pod/adapters.json").parent.mkdir()
    texts = []

    def record_text_and_open_store(url):
        texts.append(output_path.read_text())
        return open_store(url)

    monkeypatch.setattr(download_adapters, "open_store", record_text_and_open_store)
    downloader = AdapterDownloader("s3://models", output_path)
    downloader.sync_adapters(AdapterDownloads({"sql": path}))
    first_listing = json.loads(output_path.read_text())
    downloader.sync_adapters(AdapterDownloads({"sql": path, "poems": path}))
    assert texts[0] == ""  # a new pod waits for its adapters
    assert json.loads(texts[1]) == first_listing | {"poems": None}
