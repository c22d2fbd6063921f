"""The S3, ModelScope and OCI sources: validation, credentials, pinning and changed files."""

import pytest
from pydantic import ValidationError

from llm_core.errors import ModelError
from llm_core.model_files.fingerprint import FINGERPRINT_VARIABLE, validate_fingerprint
from llm_core.sizing.report import InspectionReport
from llm_operator.api.status import PreflightStatus
from llm_operator.config import OperatorConfig
from llm_operator.errors import SpecError
from llm_operator.manifests.pinned_files import are_files_overwritten, replace_fingerprint
from llm_operator.manifests.pod import build_pod_template
from llm_operator.preflight.job import build_preflight_job
from llm_operator.state.observed import ObservedState
from llm_operator.status.serving import get_model_label
from tests.operator import fake_kubelet
from tests.operator.manifest_builders import (
    SERVICE_NAME,
    build_env,
    build_llm_service,
    build_model_objects,
    get_container,
    get_pod_spec,
    parse_service,
)
from tests.operator.status_helpers import list_event_reasons
from tests.support.llmservices import wait_for_reason
from tests.support.shell import SetupError

S3 = {"s3": {"bucket": "models", "endpoint": "http://minio.test:9000", "secretName": "secret"}}
MODELSCOPE = {"modelscope": {"id": "a/b", "revision": "v1", "tokenSecretRef": {"name": "secret"}}}
OCI = {"oci": {"reference": "registry.test:5000/a/b:v1", "secretName": "secret"}}
INVALID_SOURCES = [
    {"s3": {"bucket": "models/chat"}},
    {"s3": {"bucket": "models", "endpoint": "https://key:secret@minio.test"}},
    {"s3": {"bucket": "models", "endpoint": "https://allowed.test#@other.test"}},
    {"s3": {"bucket": "models", "region": "other.test/"}},
    {"modelscope": {"id": "chat"}},
    {"oci": {"reference": "library/chat"}},
    {"oci": {"reference": "registry.test/a//b"}},
    {"oci": {"reference": "registry.test/chat@sha256:12"}},
    S3 | OCI,
]


def build_template(model, *, spec=None, **pin):
    service = parse_service(build_llm_service(model=model, **spec or {}))
    preflight = PreflightStatus(spec_hash="", fits="True", reason="", message="", since="", **pin)
    return build_pod_template(service, OperatorConfig(), preflight=preflight)


def get_download(pod):
    return next(item for item in pod["initContainers"] if item["name"] == "download")


def get_env(container):
    return {variable["name"]: variable.get("value") for variable in container["env"]}


def list_secret_keys(container):
    references = (item.get("valueFrom", {}).get("secretKeyRef") for item in container["env"])
    return [reference["key"] for reference in references if reference]


@pytest.mark.parametrize(
    ("source", "url", "keys"),
    [
        (
            S3,
            "s3://models/chat",
            ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"],
        ),
        (MODELSCOPE, "modelscope://a/b@v1//chat", ["token"]),
        (OCI, "oci://registry.test:5000/a/b:v1//chat", [".dockerconfigjson"]),
    ],
)
def test_credentials_reach_download_and_preflight_but_not_model(source, url, keys):
    model = source | {"path": "/chat/"}
    service, template = parse_service(build_llm_service(model=model)), build_template(model)
    check = get_container(build_preflight_job(service, OperatorConfig(), ObservedState()))
    assert f"--mount=/data/model={url}" in check["args"]
    assert list_secret_keys(check) == list_secret_keys(get_download(template["spec"])) == keys
    assert list_secret_keys(template["spec"]["containers"][0]) == []
    assert get_model_label(template) == service.spec.model.display_name == url


def test_preflight_job_has_workload_identity_of_model_pod():
    patch = {"spec": {"serviceAccountName": "reader"}}
    service = parse_service(
        build_llm_service(model={"s3": {"bucket": "models"}}, podTemplate=patch)
    )
    job = build_preflight_job(service, OperatorConfig(), ObservedState())
    assert get_pod_spec(job)["serviceAccountName"] == "reader"
    assert list_secret_keys(get_container(job)) == []


@pytest.mark.parametrize(
    ("source", "host"),
    [
        (S3, "minio.test"),
        ({"s3": {"bucket": "models", "region": "us-west-2"}}, "s3.us-west-2.amazonaws.com"),
        (MODELSCOPE, "modelscope.cn"),
        (OCI, "registry.test"),
    ],
)
def test_host_must_be_allowed(source, host):
    def build_with_allowed_host(allowed_host):
        storage = {"allowedHosts": [allowed_host]}
        config = OperatorConfig.model_validate({"storage": storage, "namespaces": ["default"]})
        return build_model_objects(config, model=source)

    assert "Deployment" in build_with_allowed_host(host)
    with pytest.raises(
        SpecError, match=f"spec.model.{next(iter(source))}: {host} is not an allowed"
    ):
        build_with_allowed_host("other.test")


@pytest.mark.parametrize(
    ("source", "name", "expected"),
    [
        (S3, "AWS_ENDPOINT_URL_S3", "http://minio.test:9000"),
        ({"s3": {"bucket": "models"}}, "AWS_ENDPOINT_URL", None),
        (MODELSCOPE, "MODELSCOPE_ENDPOINT", "https://modelscope.cn"),
    ],
)
def test_env_cannot_replace_endpoint(source, name, expected):
    template = build_template(source, spec={"env": build_env(**{name: "https://other.test"})})
    assert get_env(get_download(template["spec"]))[name] == expected


@pytest.mark.parametrize("has_unpinned_files", [None, True])
def test_pods_download_resolved_digest(has_unpinned_files):
    template = build_template(OCI, commit="sha256:0a", has_unpinned_files=has_unpinned_files)
    assert get_download(template["spec"])["args"][-1] == "--revision=sha256:0a"


def test_overwritten_bucket_is_distinguished_from_another_bucket():
    old, new = build_template(S3, fingerprint="0a"), build_template(S3, fingerprint="0b")
    assert are_files_overwritten(old, new)
    assert replace_fingerprint(old, "0b") == new["spec"]
    for change in ({"bucket": "other"}, {"endpoint": "https://other.test"}):
        other = build_template({"s3": S3["s3"] | change}, fingerprint="0b")
        assert not are_files_overwritten(old, other)


def test_api_server_and_operator_reject_invalid_sources(kubectl):
    for source in INVALID_SOURCES:
        with pytest.raises(ValidationError):
            parse_service(build_llm_service(model=source))
        with pytest.raises(SetupError, match=r"spec\.model"):
            kubectl.apply(build_llm_service(model=source))


def test_changed_object_is_checked_and_rolled_out(kubectl):
    def deploy_version(fingerprint):
        report = InspectionReport(fits=True, reason="Fits", message="", fingerprint=fingerprint)
        fake_kubelet.finish_check(kubectl, report)
        pod = fake_kubelet.start_pod(kubectl)
        wait_for_reason(kubectl, SERVICE_NAME, "Serving")
        download = get_download(kubectl.get("pod", pod)["spec"])
        assert get_env(download)[FINGERPRINT_VARIABLE] == fingerprint
        return pod

    kubectl.apply(fake_kubelet.build_minimal_service(preflight=True, model=S3))
    pod = deploy_version("0a")
    with pytest.raises(ModelError) as error:
        validate_fingerprint("0b", "0a")
    fake_kubelet.report_crash(kubectl, pod, f"error: {error.value}")
    deploy_version("0b")
    assert "ModelFilesChanged" in list_event_reasons(kubectl)
    assert kubectl.get("llm", SERVICE_NAME)["status"]["model"] == "s3://models"
