"""Detects a completion that ends with consecutive copies of one token sequence."""

from collections import deque


class RepetitionDetector:
    def __init__(self, min_pattern_size: int, max_pattern_size: int, min_count: int) -> None:
        self._min_pattern_size = min_pattern_size
        self._min_count = min_count
        self._recent_token_ids: deque[int] = deque(maxlen=max_pattern_size)  # newest first
        # By pattern size: how many trailing tokens each equal the token that far before them.
        self._match_lengths: dict[int, int] = {}

    def feed(self, token_id: int) -> bool:
        """Append a token, and return whether it completes `min_count` copies of a pattern."""
        self._match_lengths = {
            size: self._match_lengths.get(size, 0) + 1
            for size, earlier_id in enumerate(self._recent_token_ids, 1)
            if earlier_id == token_id and size >= self._min_pattern_size
        }
        self._recent_token_ids.appendleft(token_id)
        return any(
            length >= size * (self._min_count - 1) for size, length in self._match_lengths.items()
        )
