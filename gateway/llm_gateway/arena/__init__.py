"""The gateway's playground routes: the model list, blind comparisons and the leaderboard.

The server selects both models of a comparison and returns only a random ID, so a client cannot
learn their names before it votes. Votes are stored in SQLite, and ratings are computed from their
tallies.
"""

from llm_gateway.arena.model_list import PoolEntry
from llm_gateway.arena.routes import PlaygroundConfig, add_playground

__all__ = ["PlaygroundConfig", "PoolEntry", "add_playground"]
