"""Leaderboard ratings from the Bradley-Terry model, which unlike Elo ignores vote order."""

import math
import statistics
from collections import Counter, defaultdict
from functools import lru_cache

from msgspec import Struct

from llm_gateway.arena.votes import VoteTally

_MEAN_RATING = 1000
_RATING_SCALE = 400 / math.log(10)  # the Elo scale: a 400-point lead means 10:1 odds
_MAX_ITERATIONS = 200
_CONVERGENCE_TOLERANCE = 1e-5

# Win counts by model, then by opponent. A tie counts as half a win for each.
type _WinMatrix = dict[str, dict[str, float]]


class LeaderboardEntry(Struct):
    model: str
    rating: int
    margin: int  # half of an approximate 95% interval
    wins: int
    ties: int
    losses: int


@lru_cache(maxsize=2)  # one for each arena
def compute_leaderboard(tallies: tuple[VoteTally, ...]) -> list[LeaderboardEntry]:
    """Compute each model's rating and 95% confidence margin, highest rating first."""
    wins: _WinMatrix = defaultdict(lambda: defaultdict(float))
    outcomes = Counter[tuple[str, float]]()
    for model_a, model_b, winner, vote_count in tallies:
        score = {"a": 1, "b": 0}.get(winner, 0.5)
        for model, opponent, model_score in (
            (model_a, model_b, score),
            (model_b, model_a, 1 - score),
        ):
            wins[model][opponent] += model_score * vote_count
            outcomes[model, model_score] += vote_count
    strengths = _fit_bradley_terry(wins) if wins else {}
    return [
        LeaderboardEntry(
            model,
            round(_MEAN_RATING + _RATING_SCALE * math.log(strengths[model])),
            round(
                1.96
                * _RATING_SCALE
                / math.sqrt(_compute_fisher_information(model, wins, strengths))
            ),
            *(outcomes[model, score] for score in (1, 0.5, 0)),
        )
        for model in sorted(strengths, key=lambda model: (-strengths[model], model))
    ]


def _fit_bradley_terry(wins: _WinMatrix) -> dict[str, float]:
    """Fit each model's strength by fixed-point iteration.

    A prior of one win and one loss against an average model keeps every strength finite.
    """
    strengths = dict.fromkeys(wins, 1.0)
    for _ in range(_MAX_ITERATIONS):
        previous_strengths = dict(strengths)
        for model, wins_by_opponent in wins.items():
            model_strength = strengths[model]
            weighted_wins = weighted_losses = 1 / (model_strength + 1)
            for opponent, count in wins_by_opponent.items():
                strength_sum = model_strength + strengths[opponent]
                weighted_wins += count * strengths[opponent] / strength_sum
                weighted_losses += wins[opponent][model] / strength_sum
            strengths[model] = weighted_wins / weighted_losses
        average = statistics.geometric_mean(strengths.values())
        strengths = {model: strength / average for model, strength in strengths.items()}
        if all(
            math.isclose(strengths[name], previous_strengths[name], rel_tol=_CONVERGENCE_TOLERANCE)
            for name in wins
        ):
            break
    return strengths


def _compute_fisher_information(model: str, wins: _WinMatrix, strengths: dict[str, float]) -> float:
    model_strength = strengths[model]
    games = [
        (win_count + wins[opponent][model], strengths[opponent])
        for opponent, win_count in wins[model].items()
    ]
    return sum(
        count * model_strength * opponent_strength / (model_strength + opponent_strength) ** 2
        for count, opponent_strength in [*games, (2, 1)]
    )
