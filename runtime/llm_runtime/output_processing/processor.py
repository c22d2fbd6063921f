"""Converts the engine outputs of one choice to deltas, for streaming and full responses alike."""

from collections import deque
from collections.abc import Collection, Iterable, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from llm_runtime.engines.interface import (
    EngineOutput,
    OutputParser,
    ParsedOutput,
    TokenLogprobs,
    ToolCallDelta,
)
from llm_runtime.output_processing.detokenizer import IncrementalDetokenizer
from llm_runtime.output_processing.repetition import RepetitionDetector
from llm_runtime.output_processing.stop_strings import StopStringFilter

FinishReason = Literal["stop", "length", "tool_calls", "repetition"]


class TokenWithLogprobs(NamedTuple):
    token_id: int
    logprobs: TokenLogprobs | None  # a prompt's first token has none
    start: int  # character offset in the choice's text
    end: int


class OutputDelta(Struct, gc=False):
    """The output that one step added to a choice."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = []
    logprob_tokens: list[TokenWithLogprobs] = []
    finish_reason: FinishReason | None = None
    stop_string: str | None = None  # the one that ended the choice
    # Set only if the response includes them.
    token_ids: Sequence[int] = ()
    prompt_logprobs: list[TokenLogprobs] | None = None

    def __bool__(self) -> bool:
        return bool(
            self.content
            or self.finish_reason
            or self.reasoning
            or self.tool_calls
            or self.logprob_tokens
            or self.token_ids
        )


class OutputProcessor:
    def __init__(
        self,
        detokenizer: IncrementalDetokenizer,
        stop_strings: Iterable[str] = (),
        stop_token_ids: Iterable[int] = (),
        parser: OutputParser | None = None,
        *,
        min_tokens: int = 0,
        included_stops: Collection[str | int] = (),
        repetition_detector: RepetitionDetector | None = None,
    ) -> None:
        """Stop strings are not matched in the first `min_tokens` tokens.

        The stop strings and stop token ids in `included_stops` stay in the text.
        """
        self._min_tokens = min_tokens
        self._included_stops = included_stops
        self._repetition_detector = repetition_detector
        self._detokenizer = detokenizer
        self._stop_filter = StopStringFilter(stop_strings, included_stops)
        self._stop_token_ids = frozenset(stop_token_ids)
        self._parser = parser
        self._unparsed_tokens: deque[tuple[int, str]] = deque()
        self._unparsed_text = ""
        self._has_tool_calls = False
        # Logprobs include their token's text, so they are buffered for as long as that text is.
        self._pending_logprobs: deque[TokenWithLogprobs] = deque()
        self._decoded_length = 0
        self._emitted_length = 0
        self.token_count = 0
        self.reasoning_token_count = 0
        self.is_finished = False

    @property
    def has_unsent_logprobs(self) -> bool:
        return bool(self._pending_logprobs) and not self.is_finished

    def feed(self, output: EngineOutput) -> OutputDelta:
        """Process one engine output, and return the part that can be sent now."""
        text, is_repeating = "", False
        for index, token_id in enumerate(output.token_ids):
            self.token_count += 1
            is_stop_token = token_id in self._stop_token_ids
            if is_stop_token and token_id not in self._included_stops:
                break
            token_text = self._decode_token(token_id, output.logprobs, index)
            if self._parser:
                self._unparsed_tokens.append((token_id, token_text))
            text += (
                token_text
                if self.token_count <= self._min_tokens
                else self._stop_filter.feed(token_text)
            )
            if is_stop_token or self._stop_filter.is_stopped:
                break
            if self._repetition_detector and self._repetition_detector.feed(token_id):
                # As in vLLM, max_tokens and min_tokens take precedence.
                is_final_token = output.finish_reason and index == len(output.token_ids) - 1
                if is_repeating := not is_final_token and self.token_count >= self._min_tokens:
                    break

        delta = OutputDelta()
        if self._stop_filter.is_stopped or output.finish_reason or is_repeating:
            self.is_finished = True
            is_truncated = output.finish_reason == "length" and not self._stop_filter.is_stopped
            delta.finish_reason = (
                "repetition" if is_repeating else "length" if is_truncated else "stop"
            )
            delta.stop_string = self._stop_filter.matched_stop
            text += self._stop_filter.flush()
        delta.content = text
        self._emitted_length += len(text)
        if self._pending_logprobs:
            delta.logprob_tokens = self._pop_ready_logprobs()
        if self._parser and (text or self.is_finished):
            self._apply_parser(self._parser, delta)
        return delta

    def _decode_token(
        self, token_id: int, logprobs: Sequence[TokenLogprobs | None] | None, index: int
    ) -> str:
        token_text = self._detokenizer.feed(token_id)
        start, self._decoded_length = self._decoded_length, self._decoded_length + len(token_text)
        if logprobs:
            end = start + max(
                len(token_text), 1
            )  # a partial character ends where the full one does
            self._pending_logprobs.append(TokenWithLogprobs(token_id, logprobs[index], start, end))
        return token_text

    def _pop_ready_logprobs(self) -> list[TokenWithLogprobs]:
        pending, ready = self._pending_logprobs, []
        should_flush = self.is_finished and not self._stop_filter.is_stopped
        while pending and (should_flush or pending[0].end <= self._emitted_length):
            ready.append(pending.popleft())
        return ready

    def _apply_parser(self, parser: OutputParser, delta: OutputDelta) -> None:
        """Split `delta.content` into content, reasoning and tool calls, in place.

        Parsers match token ids with text, so they receive one complete token at a time, after it
        has passed the stop string filter.
        """
        text, parsed = self._unparsed_text + delta.content, ParsedOutput()
        while self._unparsed_tokens and len(self._unparsed_tokens[0][1]) <= len(text):
            token_id, token_text = self._unparsed_tokens.popleft()
            parsed_token = parser.feed(token_text, [token_id], is_last=False)
            self.reasoning_token_count += bool(parsed_token.reasoning)
            parsed.extend(parsed_token)
            text = text[len(token_text) :]
        if self.is_finished:
            parsed.extend(parser.feed(text, [], is_last=True))
        self._unparsed_text = text
        delta.content, delta.reasoning = parsed.content, parsed.reasoning
        delta.tool_calls = parsed.tool_calls
        self._has_tool_calls |= bool(parsed.tool_calls)
        if delta.finish_reason == "stop" and self._has_tool_calls:
            delta.finish_reason = "tool_calls"


def merge_deltas(deltas: list[OutputDelta]) -> OutputDelta:
    """Merge all the deltas of a choice, for a non-streaming response."""
    calls: dict[int, ToolCallDelta] = {}
    for call_delta in (call for delta in deltas for call in delta.tool_calls):
        call = calls.setdefault(call_delta.index, ToolCallDelta(call_delta.index))
        call.id, call.name = call.id or call_delta.id, call.name or call_delta.name
        call.arguments += call_delta.arguments
    return OutputDelta(
        content="".join(delta.content for delta in deltas),
        reasoning="".join(delta.reasoning for delta in deltas),
        tool_calls=list(calls.values()),
        logprob_tokens=[token for delta in deltas for token in delta.logprob_tokens],
        finish_reason=deltas[-1].finish_reason,
        stop_string=deltas[-1].stop_string,
        token_ids=[token_id for delta in deltas for token_id in delta.token_ids],
        prompt_logprobs=deltas[0].prompt_logprobs,
    )


class EchoOutputProcessor(OutputProcessor):
    """Prepends the prompt to the completion. Clients use `echo` to get a text's logprobs."""

    def __init__(
        self,
        detokenizer: IncrementalDetokenizer,
        stop_strings: Iterable[str],
        stop_token_ids: Iterable[int],
        prompt: list[int],
        *,
        prompt_only: bool,
        min_tokens: int = 0,
        included_stops: Collection[str | int] = (),
        repetition_detector: RepetitionDetector | None = None,
    ) -> None:
        super().__init__(
            detokenizer,
            stop_strings,
            stop_token_ids,
            min_tokens=min_tokens,
            included_stops=included_stops,
            repetition_detector=repetition_detector,
        )
        self._unsent_prompt = prompt
        self._prompt_only = prompt_only

    def feed(self, output: EngineOutput) -> OutputDelta:
        prompt, self._unsent_prompt = self._unsent_prompt, []
        logprobs = None if output.prompt_logprobs is None else [None, *output.prompt_logprobs]
        prompt_text = "".join(
            self._decode_token(token_id, logprobs, index) for index, token_id in enumerate(prompt)
        )
        self._emitted_length += len(prompt_text)
        delta = super().feed(
            EngineOutput(output.id, finish_reason="length") if self._prompt_only else output
        )
        delta.content = prompt_text + delta.content
        return delta
