"""The protocol that lets a router resume an interrupted stream on another replica.

The router sets `stream_options.progress`. The runtime then sends `StreamMetadata` in a header, and
follows its events with a checkpoint of their token ids. Events are committed only once their
checkpoint arrives, so text and ids agree wherever a stream breaks. To resume, the router sends the
same request to another replica with `stream_options.resume`.

A checkpoint entry is a token id with its choice's index in the high bits. A negative entry, the
bitwise complement of an index, marks a choice that finished before the others.
"""

from collections.abc import Iterable

from msgspec import Struct, field

FINGERPRINT_HEADER = "x-llmservice-fingerprint"
STREAM_METADATA_HEADER = "x-llmservice-opening"

# An SSE comment. JSON has no bare newline, so generated text cannot forge one.
TOKEN_CHECKPOINT_PREFIX = b"\n: tokens "
_CHOICE_STRIDE = 1 << 32


class StreamMetadata(Struct, frozen=True):
    id: str
    created: int
    prompt_tokens: int
    # A digest of the fingerprint, prompt and sampling parameters. None if it cannot be resumed.
    resume_digest: str | None = field(name="seal")


class ResumeState(Struct):
    metadata: StreamMetadata = field(name="opening")
    token_ids: list[int]


class ChoiceProgress(Struct):
    token_ids: list[int] = []
    is_finished: bool = False


def build_checkpoint_entries(
    choice_index: int, token_ids: Iterable[int], *, is_finished: bool
) -> list[int]:
    entries = [choice_index * _CHOICE_STRIDE + token_id for token_id in token_ids]
    return [*entries, ~choice_index] if is_finished else entries


def parse_checkpoint_entries(entries: Iterable[int], choice_count: int) -> list[ChoiceProgress]:
    """Group `entries` by choice. Raise IndexError if one's index is not below `choice_count`."""
    choices = [ChoiceProgress() for _ in range(choice_count)]
    for entry in entries:
        if entry < 0:
            choices[~entry].is_finished = True
        else:
            choice_index, token_id = divmod(entry, _CHOICE_STRIDE)
            choices[choice_index].token_ids.append(token_id)
    return choices


def count_checkpoint_tokens(encoded_entries: bytes | bytearray) -> int:
    return encoded_entries.count(b",") - encoded_entries.count(b"-")


def encode_token_checkpoint(entries: Iterable[int]) -> bytes:
    """Encode `entries` as an SSE comment.

    Each entry ends in a comma, so checkpoints can be concatenated and counted without parsing.
    """
    return b"%b%b\n" % (
        TOKEN_CHECKPOINT_PREFIX,
        b"".join([b"%d," % entry for entry in entries]),
    )
