import random

from hypothesis import given
from hypothesis import strategies as st

from llm_runtime.speculative import Drafter
from llm_runtime.speculative.drafter import NgramIndex

PASSAGE = list(range(60_000, 60_100))  # ids that are surrogates or astral as characters work too


def simulate_decoding(drafter, prompt, completion, batch_size=1, request_id=0):
    """Simulate generating `completion`. Return the counts of steps, drafted and accepted tokens."""
    generated_count = steps = 1
    drafted = accepted = 0
    while generated_count < len(completion):
        token_ids = prompt + completion[:generated_count]
        draft = drafter.draft(
            request_id, token_ids, prompt_length=len(prompt), batch_size=batch_size
        )
        assert len(draft) <= 8
        matched_count = next(
            (
                n
                for n, token in enumerate(draft)
                if completion[generated_count + n : generated_count + n + 1] != [token]
            ),
            len(draft),
        )
        generated_count, steps = generated_count + matched_count + 1, steps + 1
        drafted, accepted = drafted + len(draft), accepted + matched_count
    drafter.finish(request_id, prompt + completion)
    assert drafter.take_counts() == (drafted, accepted)
    return steps, drafted, accepted


def create_drafter():
    return Drafter(max_draft_length=8, step_cost_in_tokens=12)


def test_drafter_reduces_steps_when_completion_copies_prompt():
    steps, _, _ = simulate_decoding(create_drafter(), [1, *PASSAGE, 2], PASSAGE)
    assert steps <= 16


def test_drafter_drafts_from_earlier_completion():
    drafter = create_drafter()
    assert simulate_decoding(drafter, [1, 2], PASSAGE) == (100, 0, 0)
    assert simulate_decoding(drafter, [3, 4], [5, *PASSAGE])[0] <= 18


def test_drafter_backs_off_when_acceptance_rate_is_low():
    noise = random.Random(0).choices(range(100), k=4000)
    steps, drafted, _ = simulate_decoding(create_drafter(), noise[:1000], noise[1000:])
    assert drafted < steps / 10  # though every step has a match to draft from


def test_drafter_shortens_drafts_for_larger_batches():
    steps = [
        simulate_decoding(create_drafter(), PASSAGE, PASSAGE, size)[0] for size in (1, 64, 10_000)
    ]
    assert steps[0] < steps[1] < steps[2]


@given(
    st.lists(
        st.lists(st.sampled_from([0, 1, 0xD800, 200_000]), min_size=2, max_size=60), max_size=4
    )
)
def test_drafter_counts_are_correct_for_any_completion(texts):
    drafter = create_drafter()
    for text in texts:
        _, drafted, accepted = simulate_decoding(drafter, text[:1], text[1:])
        assert accepted <= drafted


def test_ngram_index_evicts_oldest_generation():
    index = NgramIndex(tokens_per_generation=10)
    for completion in ("abcdefgh", "ijklmnop", "qrstuvwx"):
        index.add_completion(completion)
    assert not list(index.find_continuations("abcd"))
    assert next(index.find_continuations("..ijkl")) == ("ijklmnop", 4)
