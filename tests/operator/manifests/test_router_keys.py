"""Routers use the serving pods' API keys, so key rotation causes no downtime."""

import pytest

from llm_operator.api.status import FailureRecord, LLMServiceStatus, RolloutStatus
from llm_operator.controller.plan import build_reconcile_plan
from llm_operator.manifests.metadata import is_router_object
from llm_operator.manifests.spec_hash import get_spec_hash
from llm_operator.manifests.workload import build_controller_revision
from llm_operator.state.observed import ObservedState
from tests.operator.cluster_state_builders import (
    CONFIG,
    NOW,
    format_time_ago,
    make_pod,
    make_ready_pod,
    make_service,
    make_template,
)
from tests.operator.manifest_builders import build_env, get_env_values, get_pod_spec


def build_secret_keys_spec(name):
    return {"apiKeys": {"secretName": name}}


def build_env_keys_spec(key):
    return {"env": build_env(OPENAI_API_KEYS=key)}


def plan_router_deployment(old, new, *pods, **state):
    """Return the router Deployment during a rollout. Each pod is a (builder, spec) pair."""
    service = make_service(**new, router={}, preflight=False)
    versions = {get_spec_hash(pod): pod for pod in (make_template(**old), make_template(**new))}
    before, after = versions
    rollout = RolloutStatus(version=after, ready_version=before, strategy="Auto", **state)
    observed = ObservedState(
        [build_controller_revision(service.metadata, *version) for version in versions.items()],
        [make(make_template(**spec)) for make, spec in pods],
    )
    service = service.model_copy(update={"status": LLMServiceStatus(rollout=rollout)})
    manifests = (
        write.manifest
        for write in build_reconcile_plan(service, observed, CONFIG, NOW).router_writes
    )
    return next(
        manifest
        for manifest in manifests
        if manifest["kind"] == "Deployment" and is_router_object(manifest)
    )


def get_api_keys_source(deployment):
    (volume,) = get_pod_spec(deployment)["volumes"]
    if secret := volume.get("secret"):
        return secret["secretName"]
    return get_env_values(deployment)["OPENAI_API_KEYS"]


@pytest.mark.parametrize("old", [build_secret_keys_spec("old"), build_env_keys_spec("old")])
@pytest.mark.parametrize("new", [build_secret_keys_spec("new"), build_env_keys_spec("new")])
def test_routers_switch_to_new_keys_once_no_old_pod_serves(old, new):
    def get_router_keys(*pods, **state):
        return get_api_keys_source(plan_router_deployment(old, new, *pods, **state))

    assert get_router_keys((make_ready_pod, old), (make_pod, new)) == "old"
    assert get_router_keys((make_ready_pod, new)) == "new"
    assert get_router_keys() == "new"  # a request with a new key must scale it from zero
    crashed = FailureRecord(reason="Crashed", message="", time=format_time_ago(0))
    assert get_router_keys((make_ready_pod, old), rolled_back=crashed) == "old"


@pytest.mark.parametrize("old", [{}, {"env": build_env(OPENAI_API_KEYS="k", API_KEYS_DIR="/mine")}])
def test_routers_use_new_keys_at_once_if_old_keys_are_unavailable(old):
    assert (
        get_api_keys_source(
            plan_router_deployment(old, build_secret_keys_spec("new"), (make_ready_pod, old))
        )
        == "new"
    )


def test_pod_template_keys_volume_applies_to_routers():
    volume = {"name": "keys", "secret": {"secretName": "other"}}
    new = build_secret_keys_spec("named") | {"podTemplate": {"spec": {"volumes": [volume]}}}
    assert get_api_keys_source(plan_router_deployment({}, new)) == "other"
