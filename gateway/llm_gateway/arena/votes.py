"""Schema and migrations of the votes database. Every release must open all earlier versions.

Stores comparisons and at most one vote for each.
"""

import asyncio
import contextlib
import logging
import secrets
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from llm_core.errors import NotFoundError, RequestError, SettingError, UnavailableError

_APPLICATION_ID = int.from_bytes(b"LLMV")

# Schema version N is the result of the first N migrations. Append only; never edit an entry.
_MIGRATIONS = [
    [
        """CREATE TABLE comparisons (
            id TEXT NOT NULL UNIQUE,
            arena TEXT NOT NULL,
            model_a TEXT NOT NULL,
            model_b TEXT NOT NULL,
            a_has_answered INTEGER NOT NULL DEFAULT 0,
            b_has_answered INTEGER NOT NULL DEFAULT 0
        )""",
        """CREATE TABLE votes (
            comparison TEXT PRIMARY KEY,
            arena TEXT NOT NULL,
            model_a TEXT NOT NULL,
            model_b TEXT NOT NULL,
            winner TEXT NOT NULL CHECK (winner IN ('a', 'b', 'tie', 'both_bad')),
            cast_at TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP
        )""",
        # The leaderboard reads only this table, so its cost is independent of the vote count.
        """CREATE TABLE tallies (
            arena TEXT, model_a TEXT, model_b TEXT, winner TEXT, votes INTEGER NOT NULL,
            PRIMARY KEY (arena, model_a, model_b, winner)
        ) WITHOUT ROWID""",
        """CREATE TRIGGER count_vote AFTER INSERT ON votes BEGIN
            INSERT INTO tallies VALUES (new.arena, new.model_a, new.model_b, new.winner, 1)
            ON CONFLICT (arena, model_a, model_b, winner) DO UPDATE SET votes = votes + 1;
        END""",
        """CREATE TRIGGER discount_vote AFTER DELETE ON votes BEGIN
            UPDATE tallies SET votes = votes - 1 WHERE (arena, model_a, model_b, winner)
                = (old.arena, old.model_a, old.model_b, old.winner);
        END""",
    ],
]


def open_votes_database(path: Path) -> sqlite3.Connection:
    """Open the database at `path`, creating or migrating it as needed.

    Raises SettingError, without modifying the file, if it belongs to another application or has a
    newer schema version.
    """
    with contextlib.ExitStack() as on_failure:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            database = sqlite3.connect(path.absolute(), isolation_level=None)
            on_failure.callback(database.close)
            database.execute("BEGIN IMMEDIATE")
            _apply_migrations(database)
            database.execute("COMMIT")
        except (OSError, sqlite3.Error) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            raise SettingError(f"--votes-file: {path} cannot be used: {reason}") from None
        on_failure.pop_all()
    return database


def _apply_migrations(database: sqlite3.Connection) -> None:
    application_id, version, table_count = database.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if application_id != _APPLICATION_ID and (application_id or version or table_count):
        raise sqlite3.DatabaseError("it is another program's database")
    if version > len(_MIGRATIONS):
        raise sqlite3.DatabaseError(
            f"its schema version is {version}, and this release supports up to {len(_MIGRATIONS)}; "
            "upgrade the gateway"
        )
    for statements in _MIGRATIONS[version:]:
        for statement in statements:
            database.execute(statement)
    database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
    database.execute(f"PRAGMA user_version = {len(_MIGRATIONS)}")


log = logging.getLogger(__name__)

Side = Literal["a", "b"]
Winner = Literal["a", "b", "tie", "both_bad"]

_MAX_COMPARISONS = 100_000


class Comparison(NamedTuple):
    arena: str
    model_a: str
    model_b: str


class Vote(Struct):
    model_a: str
    model_b: str
    winner: Winner


class VoteTally(NamedTuple):
    model_a: str
    model_b: str
    winner: Winner
    vote_count: int


class UnansweredComparisonError(RequestError):
    status = 409
    code = "unanswered_comparison"


class VoteStore:
    """SQLite store that opens its database on first use."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._database: sqlite3.Connection | None = None
        self._executor = ThreadPoolExecutor(1)  # keeps disk I/O off the event loop

    async def create_comparison(self, comparison: Comparison) -> str:
        """Insert `get_comparison`, delete the oldest beyond the limit, and return its random ID."""
        comparison_id = secrets.token_urlsafe(16)
        await self._execute(
            "INSERT INTO comparisons (id, arena, model_a, model_b) VALUES (?, ?, ?, ?)",
            comparison_id,
            *comparison,
        )
        await self._execute(
            "DELETE FROM comparisons WHERE rowid <= (SELECT max(rowid) FROM comparisons) - ?",
            _MAX_COMPARISONS,
        )
        return comparison_id

    async def get_comparison(self, comparison_id: str) -> Comparison:
        """Return the comparison with this ID, or raise NotFoundError."""
        rows = await self._execute(
            "SELECT arena, model_a, model_b FROM comparisons WHERE id = ?", comparison_id
        )
        if not rows:
            raise NotFoundError(
                "comparison: the ID is unknown or has expired; start a new comparison",
                param="comparison",
                code="comparison_not_found",
            )
        return Comparison(*rows[0])

    async def has_vote(self, comparison_id: str) -> bool:
        return bool(await self._execute("SELECT 1 FROM votes WHERE comparison = ?", comparison_id))

    async def mark_side_answered(self, comparison_id: str, side: Side) -> None:
        """Record that `side` has produced output. A vote requires output from both sides."""
        await self._execute(
            f"UPDATE comparisons SET {side}_has_answered = 1 WHERE id = ?", comparison_id
        )

    async def cast_vote(self, comparison_id: str, winner: Winner) -> Vote:
        """Record a vote and return the stored one. Only a comparison's first vote is stored."""
        await self._execute(
            "INSERT OR IGNORE INTO votes (comparison, arena, model_a, model_b, winner)"
            " SELECT id, arena, model_a, model_b, ? FROM comparisons"
            " WHERE id = ? AND a_has_answered AND b_has_answered",
            winner,
            comparison_id,
        )
        rows = await self._execute(
            "SELECT model_a, model_b, winner FROM votes WHERE comparison = ?", comparison_id
        )
        if not rows:
            await self.get_comparison(comparison_id)
            raise UnansweredComparisonError("both models must respond before a vote is accepted")
        return Vote(*rows[0])

    async def get_tallies(self, arena: str) -> tuple[VoteTally, ...]:
        """Return the vote counts of `arena`, by model pair and winner."""
        rows = await self._execute(
            "SELECT model_a, model_b, winner, votes FROM tallies WHERE arena = ? AND votes", arena
        )
        return tuple(VoteTally(*row) for row in rows)

    async def _execute(self, statement: str, *values: object) -> list[Any]:
        def run() -> list[Any]:
            self._database = self._database or open_votes_database(self._path)
            return self._database.execute(statement, values).fetchall()

        try:
            return await asyncio.wrap_future(self._executor.submit(run))
        except (SettingError, sqlite3.Error) as error:
            log.error("Cannot access the votes database: %s", error)
            raise UnavailableError("the votes file cannot be used; see the gateway's log") from None
