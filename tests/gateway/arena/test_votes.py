"""The votes database, and the ratings that are computed from it."""

import contextlib
import sqlite3
from pathlib import Path

import pytest

from llm_core.errors import NotFoundError, SettingError, UnavailableError
from llm_gateway.arena import PlaygroundConfig, votes
from llm_gateway.arena.ratings import compute_leaderboard
from llm_gateway.arena.votes import Comparison, VoteStore, VoteTally, open_votes_database


def run_sql(path, script):
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript(script)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "votes.sqlite"


@pytest.mark.parametrize("dump", sorted(Path(__file__).with_name("formats").glob("*.sql")))
async def test_vote_store_opens_every_released_format(path, dump):
    run_sql(path, dump.read_text())
    store = VoteStore(path)
    assert (await store.cast_vote("decided", "b")).winner == "a"
    assert (await store.cast_vote("answered", "a")).model_b == "百川"
    assert await store.get_tallies("text") == (VoteTally("alpha", "百川", "a", 2),)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: path.write_text("not a database, " * 20), "not a database"),
        (lambda path: run_sql(path, "CREATE TABLE votes (x)"), "another program's"),
        (
            lambda path: (
                open_votes_database(path).close(),
                run_sql(path, "PRAGMA user_version = 99"),
            ),
            "version is 99, and this release supports up to 1",
        ),
    ],
)
def test_incompatible_votes_file_is_rejected_at_startup_and_unchanged(path, corrupt, message):
    corrupt(path)
    before = path.read_bytes()
    with pytest.raises(SettingError, match=f"--votes-file: .*{message}"):
        PlaygroundConfig.from_options(str(path), None, {})
    assert path.read_bytes() == before


async def test_default_votes_file_is_created_lazily_and_retried_after_failure(tmp_path):
    state = tmp_path / "state"
    store = VoteStore(
        PlaygroundConfig.from_options(None, None, {"XDG_STATE_HOME": str(state)}).votes_file
    )
    state.touch(exist_ok=False)
    with pytest.raises(UnavailableError, match="the votes file cannot be used"):
        await store.get_tallies("text")
    state.unlink()
    assert await store.get_tallies("text") == ()
    assert (state / "llmservice/votes.sqlite").exists()


async def test_vote_store_evicts_oldest_comparisons(path, monkeypatch):
    monkeypatch.setattr(votes, "_MAX_COMPARISONS", 2)
    store, pair = VoteStore(path), Comparison("text", "x", "y")
    oldest, *kept = [await store.create_comparison(pair) for _ in range(3)]
    assert [await store.get_comparison(comparison_id) for comparison_id in kept] == [pair, pair]
    with pytest.raises(NotFoundError):
        await store.get_comparison(oldest)


async def test_tallies_reflect_inserted_and_deleted_votes(path):
    open_votes_database(path).close()
    run_sql(
        path,
        """WITH RECURSIVE numbers (n) AS (SELECT 1 UNION SELECT n + 1 FROM numbers WHERE n < 20000)
        INSERT INTO votes SELECT n, 'text', 'x', 'y', iif(n % 4, 'a', 'b'), '' FROM numbers;
        DELETE FROM votes WHERE winner = 'b'""",
    )
    assert await VoteStore(path).get_tallies("text") == (VoteTally("x", "y", "a", 15000),)


def test_leaderboard_recovers_true_ratings_from_votes():
    true_ratings = {"x": 1200, "y": 1000, "z": 800}
    tallies = []
    for a, b in ("xy", "yz"):  # x and z never meet
        win_count = round(100_000 / (1 + 10 ** ((true_ratings[b] - true_ratings[a]) / 400)))
        tallies += [VoteTally(a, b, "a", win_count), VoteTally(a, b, "b", 100_000 - win_count)]
    leaderboard = compute_leaderboard(tuple(tallies))
    assert [(row.model, row.rating) for row in leaderboard] == list(true_ratings.items())
    assert all(0 < row.margin < 5 for row in leaderboard)


def test_leaderboard_rates_unbeaten_model_finitely_and_counts_ties_for_both():
    first, second = compute_leaderboard((VoteTally("x", "y", "b", 3),))
    assert (first.model, first.wins, second.losses) == ("y", 3, 3)
    assert 1000 < first.rating == 2000 - second.rating < 1400
    assert first.margin > 200

    tied = compute_leaderboard((VoteTally("x", "y", "tie", 2), VoteTally("y", "x", "both_bad", 1)))
    assert [(row.rating, row.ties) for row in tied] == [(1000, 3), (1000, 3)]
    assert compute_leaderboard(()) == []
