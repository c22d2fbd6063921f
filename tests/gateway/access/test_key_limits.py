"""Overrides of the limits for single keys. test_shared_limits.py has them on several routers."""

import pytest

from llm_core.contracts.rate_limits import RateLimits
from llm_core.errors import SettingError, TooManyRequestsError
from llm_core.http.api_keys import ApiKeyStore
from llm_gateway.access.key_names import find_unknown_key_names
from llm_gateway.access.rate_limit import RateLimitPolicy
from llm_gateway.access.shared_limits import SharedLimits
from llm_gateway.server.options import parse_limit_overrides


def test_override_replaces_only_the_limits_that_it_names():
    options = ["batch:tokensPerMinute=9000, concurrentRequests=2", "a:b:requestsPerMinute=1"]
    policy = RateLimitPolicy(RateLimits(60, 100), parse_limit_overrides(options))
    assert policy.resolve_limits("batch") == RateLimits(60, 9000, 2)
    assert policy.resolve_limits("a:b") == RateLimits(1, 100)
    assert policy.resolve_limits("web") == RateLimits(60, 100)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["batch"], "takes KEY:LIMIT=N"),
        (["tokensPerMinute=1"], "takes KEY:LIMIT=N"),
        (["batch:tokensPerHour=1"], "each of requestsPerMinute, tokensPerMinute, concurrentReq"),
        (["batch:tokensPerMinute=1,tokensPerMinute=2"], "at most once"),
        (["batch:tokensPerMinute=0"], "positive integer: .*tokensPerMinute"),
        (["batch:tokensPerMinute=9k"], "positive integer"),
        (["batch:tokensPerMinute=1", "batch:requestsPerMinute=1"], "names a key twice"),
    ],
)
def test_invalid_override_is_rejected(options, message):
    with pytest.raises(SettingError, match=message):
        parse_limit_overrides(options)


async def test_new_override_resets_no_other_key():
    defaults = RateLimits(concurrent_requests=1)
    limits = SharedLimits(RateLimitPolicy(defaults), "router", session=None, tasks=None)
    for key in ("web", "batch"):
        await limits.acquire(key, 0)
    limits.set_policy(RateLimitPolicy(defaults, {"batch": RateLimits(concurrent_requests=2)}))
    await limits.acquire("batch", 0)
    with pytest.raises(TooManyRequestsError, match="1 concurrent"):
        await limits.acquire("web", 0)


def test_unknown_key_names_follow_the_key_directory(tmp_path):
    limits = RateLimits(concurrent_requests=1)
    policy = RateLimitPolicy(limits, dict.fromkeys(["anonymous", "batch", "key-1"], limits))
    assert find_unknown_key_names(policy, ApiKeyStore()) == ("batch", "key-1")
    keys = ApiKeyStore(["static"], tmp_path)
    assert find_unknown_key_names(policy, keys) == ("anonymous", "batch")
    (tmp_path / "batch").write_text("batch-key")
    keys.reload()
    assert find_unknown_key_names(policy, keys) == ("anonymous",)
