import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm_core.balancing import Balancer, RemotePrefixMatch, Target, hash_prompt_blocks, prefix_index
from llm_core.contracts import prefix_query

SYSTEM_PROMPT = b"You are a helpful assistant. " * 300


def hash_chat(*messages):
    """Hash a system prompt followed by alternating user and assistant messages."""
    previous_turn_length = len(messages) - 2 if len(messages) > 2 else 0
    return hash_prompt_blocks(
        [memoryview(message) for message in messages], previous_turn_part_count=previous_turn_length
    )


class FakeRouter:
    """A balancer with its own targets. With `prefix_caches`, it can query them for prefixes."""

    def __init__(self, target_count=4, prefix_caches=None):
        self.targets = [Target(f"replica {number}") for number in range(target_count)]
        self.balancer = Balancer()
        self.prefix_caches = prefix_caches
        self.query_count = 0

    def start_request(self, prompt):
        header, matches = prefix_query.encode_block_hashes(prompt.block_hashes), {}
        if self.prefix_caches:
            for target in self.balancer.get_targets_to_query(prompt, self.targets):
                block_count = self.prefix_caches[target.name].count_matching_blocks(header)
                matches[target] = RemotePrefixMatch(block_count, 0)
            self.query_count += bool(matches)
        request = self.balancer.select_target(prompt, self.targets, matches)
        if self.prefix_caches:
            self.prefix_caches[request.target.name].record_header(header)
        return request

    def complete_request(self, prompt):
        request = self.start_request(prompt)
        request.finish()
        return request.target.name


def create_prefix_caches(count):
    return {f"replica {number}": prefix_query.SeenPrefixCache() for number in range(count)}


def test_balancer_sends_shared_prefix_to_target_that_cached_it():
    router = FakeRouter()
    assert (
        len(
            {
                router.complete_request(hash_chat(SYSTEM_PROMPT, b"question %d" % n))
                for n in range(50)
            }
        )
        == 1
    )


def test_balancer_spreads_hot_system_prompt_across_targets():
    router = FakeRouter()
    loads = Counter(
        router.start_request(hash_chat(SYSTEM_PROMPT, b"question %d" % n)).target for n in range(80)
    )
    assert min(loads[target] for target in router.targets) >= 15


@pytest.mark.parametrize(("queue_length", "keeps_target"), [(10, True), (500, False)])
def test_conversation_leaves_cached_target_only_for_much_shorter_queue(queue_length, keeps_target):
    router = FakeRouter()
    first = router.start_request(hash_chat(SYSTEM_PROMPT, b"Hi"))
    first.finish()
    first.target.in_flight_count = queue_length
    assert (
        router.complete_request(hash_chat(SYSTEM_PROMPT, b"Hi", b"Hello", b"Go on"))
        == first.target.name
    ) == keeps_target


def test_balancer_sends_new_prompts_to_least_loaded_target():
    router = FakeRouter()
    loads = Counter(
        router.start_request(hash_chat(b"%03d" % number)).target for number in range(40)
    )
    assert set(loads.values()) == {10}


@pytest.mark.parametrize("can_query", [False, True])
def test_two_routers_send_each_conversation_to_one_target(can_query):
    rng, prefix_caches = random.Random(0), create_prefix_caches(16) if can_query else None
    routers = [FakeRouter(16, prefix_caches), FakeRouter(16, prefix_caches)]
    routers[1].targets.reverse()
    used_targets = set()
    for number in range(100):
        messages, conversation_targets = [b"%d" % number, rng.randbytes(3000)], set()
        for _ in range(6):
            router = rng.choice(routers)
            for target in router.targets:  # with queries, the routers need not see the same load
                target.in_flight_count = rng.randrange(4) * can_query
            conversation_targets.add(router.complete_request(hash_chat(*messages)))
            messages += [rng.randbytes(300), rng.randbytes(300)]
        assert len(conversation_targets) == 1
        used_targets |= conversation_targets
    assert len(used_targets) == 16


def test_single_router_mostly_stops_querying():
    router = FakeRouter(4, create_prefix_caches(4))
    for number in range(2000):
        router.complete_request(hash_chat(b"%d" % number))
    assert 0 < router.query_count < 100


def test_single_router_samples_at_most_one_query_per_burst():
    router = FakeRouter(4, create_prefix_caches(4))
    for number in range(256):
        router.complete_request(hash_chat(b"%d" % number))
        burst = [hash_chat(b"%d %d" % (number, index)) for index in range(8)]
        queried_targets = [
            router.balancer.get_targets_to_query(prompt, router.targets) for prompt in burst
        ]
        assert number < 64 or sum(map(bool, queried_targets)) <= 1


def test_prefix_index_evicts_least_recently_used_blocks(monkeypatch):
    monkeypatch.setattr(prefix_index, "_MAX_PREFIXES", 10)
    index = prefix_index.PrefixIndex()
    prompts = [hash_chat(b"system", b"%d" % number) for number in range(30)]
    for prompt in prompts:
        index.record_prompt(prompt, index.match_prefix(prompt, 2), "a", 2)
    is_indexed = [index.contains_block(prompt.block_hashes[1]) for prompt in prompts]
    assert is_indexed == [False] * 21 + [True] * 9
    assert index.contains_block(prompts[0].block_hashes[0])


@given(st.lists(st.binary(max_size=700), max_size=6), st.lists(st.binary(max_size=700), max_size=3))
def test_previous_turn_blocks_are_prefix_of_next_turn(earlier, added):
    before = hash_prompt_blocks([*map(memoryview, earlier)])
    after = hash_prompt_blocks(
        [*map(memoryview, earlier + added)], previous_turn_part_count=len(earlier)
    )
    assert after.block_hashes[: after.previous_turn_block_count] == before.block_hashes
    assert after.get_prefix_bytes(after.previous_turn_block_count) == before.size_bytes


def test_block_count_is_bounded_for_large_prompt():
    assert len(hash_prompt_blocks([memoryview(bytes(32 * 2**20))]).block_hashes) < 128
    assert len(hash_prompt_blocks([memoryview(b"a")] * 100_000).block_hashes) == 512


def test_seen_prefix_cache_counts_only_leading_blocks():
    cache = prefix_query.SeenPrefixCache()
    cache.record_header(prefix_query.encode_block_hashes([1, 2, 3]))
    headers = map(prefix_query.encode_block_hashes, ([1, 2, 9], [9, 2, 3], []))
    assert [cache.count_matching_blocks(header) for header in headers] == [2, 0, 0]
