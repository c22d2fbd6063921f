"""What the operator records of each version, and which spec a rollback builds from that."""

from datetime import UTC, datetime

import pytest

from llm_cli.cluster.history import History, RevisionError, list_changes
from llm_cli.cluster.rollback import plan_rollback
from llm_operator.api.model_source import ModelSpec
from llm_operator.api.status import Condition, LLMServiceStatus, PreflightStatus, RolloutStatus
from llm_operator.kube.kinds import LLM_SERVICE
from llm_operator.manifests.metadata import UPGRADED_AT_ANNOTATION, compute_hash
from llm_operator.rollout.history import MAX_RECORDED_SPEC_LENGTH, MAX_REVISIONS, update_history

NOW = datetime(2026, 1, 1, tzinfo=UTC)
READY = Condition(
    type="Ready",
    status="True",
    reason="Serving",
    message="",
    observed_generation=1,
    last_transition_time="",
)
HUB_MODEL = {"huggingface": {"id": "team/chat", "revision": "main"}}


def build_model(path):
    return {"pvc": {"claimName": "models"}, "path": path}


def build_env(**variables):
    return [{"name": name, "value": value} for name, value in variables.items()]


class Service:
    def __init__(self):
        self.metadata = {"name": "chat", "namespace": "team", "generation": 1, "annotations": {}}
        self.spec, self.status = {}, LLMServiceStatus()

    def apply(self, **spec):
        self.spec = {"image": "angel-vllm", "model": build_model("v1"), **spec}

    def roll_out(self, *, pod_image="vllm:1", commit=None, fingerprint=None, version=None, **spec):
        self.apply(**spec)
        version = version or compute_hash([self.spec, pod_image, commit, fingerprint])
        status = LLMServiceStatus(
            observed_generation=1,
            image=pod_image,
            adapters=[adapter["name"] for adapter in self.spec["model"].get("adapters", [])],
            preflight=PreflightStatus.model_construct(commit=commit, fingerprint=fingerprint),
            rollout=RolloutStatus(version=version, strategy="Auto", ready_version=version),
            conditions=[READY],
        )
        history = update_history(self._resource, self.status, status, NOW)
        self.status = status.model_copy(update={"history": history})

    def plan_rollback(self, revision=None):
        return plan_rollback(History(LLM_SERVICE, self._resource, self.status), revision)

    @property
    def _resource(self):
        return {"metadata": self.metadata, "spec": self.spec}


@pytest.fixture
def service():
    return Service()


def test_history_is_bounded_and_keeps_its_numbers(service):
    for index in range(MAX_REVISIONS + 2):
        service.roll_out(model=build_model(f"v{index + 1}"))
    assert [record.revision for record in service.status.history] == list(range(3, 13))
    assert service.plan_rollback(3).spec["model"]["path"] == "v3"
    with pytest.raises(RevisionError, match="team/chat has no revision 2; its history has 3, 4"):
        service.plan_rollback(2)
    with pytest.raises(RevisionError, match="already has the spec of revision 12"):
        service.plan_rollback(12)


def test_restart_scaling_and_new_keys_add_no_revision(service):
    service.roll_out()
    service.roll_out(restartedAt="later", replicas=3, apiKeys={"secretName": "keys"})
    (record,) = service.status.history
    assert (record.revision, record.restarted_at) == (1, "later")


def test_rollback_keeps_current_keys_exposure_and_replicas(service):
    service.roll_out(env=build_env(OPENAI_API_KEYS="revoked", SEED="1"), args=["--old"])
    current = {"replicas": 3, "apiKeys": {"secretName": "keys"}, "ingress": {"host": "a.example"}}
    service.roll_out(env=build_env(SEED="2", OPENAI_API_KEYS="valid"), nodes=2, **current)
    assert "revoked" not in service.status.history[0].model_dump_json()
    assert service.plan_rollback().spec == {
        "image": "angel-vllm",
        "model": build_model("v1"),
        "args": ["--old"],
        "env": build_env(SEED="1", OPENAI_API_KEYS="valid"),
        **current,
    }


@pytest.mark.parametrize(
    "key_args", [["--api-keys={}"], ["--api_keys", "{}"], ["--api-key", "a", "{}"]]
)
def test_rollback_keeps_the_current_keys_of_a_flag(service, key_args):
    def build_args(key):
        return [arg.format(key) for arg in key_args]

    service.roll_out(args=[*build_args("revoked"), "--seed", "1"])
    service.roll_out(args=[*build_args("valid"), "--seed=2"])
    assert "revoked" not in service.status.history[0].model_dump_json()
    assert service.plan_rollback().spec["args"] == ["--seed", "1", *build_args("valid")]


def test_rollback_pins_the_image_from_before_an_upgrade(service):
    service.roll_out()
    service.roll_out(pod_image="vllm:2", restartedAt="later")
    assert list_changes(*service.status.history) == ["image"]
    assert service.plan_rollback().spec["image"] == "vllm:1"


def test_rollback_cancels_a_pending_upgrade(service):
    service.roll_out(restartedAt="earlier")
    ready_spec = service.spec
    service.apply(restartedAt="later")
    service.metadata["annotations"] = {UPGRADED_AT_ANNOTATION: "later", "team": "search"}
    rollback = service.plan_rollback()
    assert (rollback.spec, rollback.annotations) == (ready_spec, {"team": "search"})


def test_rollback_pins_the_commit_of_a_branch_that_has_moved(service):
    service.roll_out(model=HUB_MODEL, commit="a" * 40)
    service.roll_out(model=HUB_MODEL, commit="b" * 40)
    assert list_changes(*service.status.history) == ["model files"]
    assert service.plan_rollback().spec["model"]["huggingface"]["revision"] == "a" * 40


def test_history_records_the_commit_of_adapters_that_changed_in_place(service):
    with_adapter = HUB_MODEL | {"adapters": [{"name": "sql", "path": "sql"}]}
    for model, commit in ((HUB_MODEL, "a"), (with_adapter, "b"), (HUB_MODEL, "c")):
        service.roll_out(model=model, commit=commit, version="first")
    assert [record.commit for record in service.status.history] == ["a", "b", "b"]


def test_rollback_pins_the_digest_of_a_tag_that_has_moved(service):
    old_digest, new_digest = (f"sha256:{digit * 64}" for digit in "ab")
    for digest in (old_digest, new_digest):
        service.roll_out(model={"oci": {"reference": "r.example/chat:v1"}}, commit=digest)
    model = ModelSpec.model_validate(service.plan_rollback().spec["model"])
    assert model.oci.reference == f"r.example/chat:v1@{old_digest}"


def test_rollback_rejects_a_revision_whose_files_were_overwritten(service):
    service.roll_out(fingerprint="aa")
    service.roll_out(fingerprint="bb")
    service.roll_out(fingerprint="cc", model=build_model("v2"))
    assert service.plan_rollback(2).changed_fields == ["model.path"]
    with pytest.raises(RevisionError, match="revision 1 were overwritten by those of revision 2"):
        service.plan_rollback(1)


def test_oversized_spec_is_listed_but_not_stored(service):
    service.roll_out(args=["x" * MAX_RECORDED_SPEC_LENGTH])
    service.roll_out()
    assert list_changes(*service.status.history) == ["not recorded"]
    with pytest.raises(RevisionError, match="longer than 32,768 characters"):
        service.plan_rollback()


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ({}, None),
        ({"annotations": {"argocd.argoproj.io/tracking-id": "app"}}, "Argo CD"),
        ({"labels": {"kustomize.toolkit.fluxcd.io/name": "apps"}}, "Flux"),
    ],
)
def test_rollback_names_the_tool_that_would_undo_it(service, metadata, expected):
    service.roll_out()
    service.apply(nodes=2)
    service.metadata |= metadata
    assert service.plan_rollback().gitops_tool == expected
