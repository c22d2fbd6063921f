"""Truncates streamed text at the first stop string, regardless of chunk boundaries."""

from collections.abc import Collection, Iterable


class StopStringFilter:
    """Buffers text for as long as it may be the prefix of a stop string."""

    def __init__(
        self, stop_strings: Iterable[str], included_stops: Collection[object] = ()
    ) -> None:
        """A stop string that is in `included_stops` stays in the text that it ends."""
        self._included_stops = included_stops
        self._stop_strings = tuple(stop_strings)
        self._first_characters = {stop[0] for stop in self._stop_strings}
        self._buffer = ""
        self.is_stopped = False
        self.matched_stop: str | None = None

    def feed(self, new_text: str) -> str:
        """Add `new_text`, and return the text that can be sent now."""
        text = self._buffer + new_text
        if self._first_characters.isdisjoint(text):
            return text
        # The match that ends first wins, as it would if the text arrived by single characters.
        matches = [
            (offset + len(stop), offset)
            for stop in self._stop_strings
            if (offset := text.find(stop)) >= 0
        ]
        if matches:
            self.is_stopped, self._buffer = True, ""
            end, start = min(matches)
            self.matched_stop = text[start:end]
            return text[: end if self.matched_stop in self._included_stops else start]
        safe_length = next(
            (offset for offset in range(len(text)) if self._is_stop_prefix(text, offset)), len(text)
        )
        self._buffer = text[safe_length:]
        return text[:safe_length]

    def flush(self) -> str:
        buffered_text, self._buffer = self._buffer, ""
        return buffered_text

    def _is_stop_prefix(self, text: str, offset: int) -> bool:
        return text[offset] in self._first_characters and any(
            stop.startswith(text[offset:]) for stop in self._stop_strings
        )
