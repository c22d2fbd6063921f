"""The states in which `promote` refuses. See also tests/operator/integration/test_canary.py."""

import pytest

from llm_cli.cluster.promotion import get_promotable_canary
from llm_operator.api.llmservice import PartialLLMService
from llm_operator.errors import ClusterError


def build_service(phase, generation=1):
    canary = {"id": "a", "phase": phase, "stepCount": 2, "targetWeight": 10}
    rollout = {"version": "new", "strategy": "Auto", "canary": canary}
    return PartialLLMService(
        metadata={"name": "chat", "generation": generation},
        status={"observedGeneration": 1, "rollout": rollout},
    )


@pytest.mark.parametrize(
    ("service", "message"),
    [
        (build_service("Paused", generation=2), "not reconciled the latest change"),
        (build_service("Starting"), "step 1 has not started"),
        (build_service("Promoting"), "already promoted"),
    ],
)
def test_promote_refuses_a_step_that_is_not_running(service, message):
    with pytest.raises(ClusterError, match=message):
        get_promotable_canary(service, full=False)


def test_full_promotion_needs_no_ready_replica():
    assert get_promotable_canary(build_service("Starting"), full=True).id == "a"
