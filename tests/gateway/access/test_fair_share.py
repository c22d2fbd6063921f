"""The share of the shared gateway's capacity that one owner can hold."""

import contextlib

import pytest

from llm_gateway.access.fair_share import FairShareExceededError, FairShareLimiter, Reservation


def reserve_until_rejected(limiter, owner, exit_stack):
    """Return the number of requests that `owner` is admitted."""
    request_count = 0
    with contextlib.suppress(FairShareExceededError):
        while request_count <= 10_000:
            exit_stack.enter_context(Reservation(limiter, owner))
            request_count += 1
    return request_count


def test_each_owner_gets_at_most_three_quarters_of_the_free_requests():
    limiter = FairShareLimiter(10_000, 0)
    for _ in range(2):  # the second round shows that all requests were released
        with contextlib.ExitStack() as stack:
            request_counts = [reserve_until_rejected(limiter, owner, stack) for owner in "abc"]
        assert request_counts == [7500, 1875, 468]


def test_rejected_growth_reserves_no_bytes():
    limiter = FairShareLimiter(10, 100)
    with Reservation(limiter, "a") as first, Reservation(limiter, "b") as second:
        first.grow_to(75)
        with pytest.raises(FairShareExceededError, match="a would have 76 bytes"):
            first.grow_to(76)
        second.grow_to(18)
    with Reservation(limiter, "c") as third:
        third.grow_to(75)
        assert third.size_bytes == 75


def test_running_response_grows_while_its_owners_new_bodies_are_rejected():
    limiter = FairShareLimiter(10, 80)
    with Reservation(limiter, "a") as running, Reservation(limiter, "a") as new:
        running.grow_to(60)
        with pytest.raises(FairShareExceededError):
            new.grow_to(1)
        running.grow_to(70, is_response=True)
        with pytest.raises(FairShareExceededError, match="a would have 71 bytes"):
            running.grow_to(71, is_response=True)
