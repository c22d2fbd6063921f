"""Reads calibration text and splits it into token windows."""

from pathlib import Path
from typing import Any, NamedTuple

from llm_core.errors import SettingError

DEFAULT_TEXT_PATH = Path(__file__).with_name("calibration.txt")

_WINDOW_TOKENS = 256
_MAX_WINDOW_COUNT = 40
_CHARACTERS_PER_EXCERPT = 8 * _WINDOW_TOKENS
_HELD_OUT_STRIDE = 5


class TokenWindows(NamedTuple):
    calibration: list[list[int]]
    held_out: list[list[int]]  # for perplexity, which the calibration windows would understate


def read_calibration_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SettingError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise SettingError(f"{path} is not UTF-8 at byte {error.start}; save it as UTF-8") from None
    if "\0" in text:
        raise SettingError(f"{path} is not plain text, as it has null bytes; save it as UTF-8")
    return text.strip()


def split_into_windows(text: str, tokenizer: Any) -> TokenWindows:
    """Sample token windows evenly from all of `text`.

    Each starts with BOS if prompts do, because activation outliers occur at that position.
    """
    stride = max(_CHARACTERS_PER_EXCERPT, len(text) // _MAX_WINDOW_COUNT)
    excerpts = (
        text[offset : offset + _CHARACTERS_PER_EXCERPT] for offset in range(0, len(text), stride)
    )
    tokens = tokenizer.encode("".join(excerpts), add_special_tokens=False, verbose=False)
    bos_prefix = [token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id]
    length = _WINDOW_TOKENS - len(bos_prefix)
    window_count = min(_MAX_WINDOW_COUNT, len(tokens) // length)
    if window_count < 2:
        raise SettingError(
            f"the calibration text has {len(tokens)} tokens and needs {2 * length}; "
            "add more, or omit --calibration to use the built-in text"
        )
    starts = (window_index * (len(tokens) // window_count) for window_index in range(window_count))
    windows = [bos_prefix + tokens[start : start + length] for start in starts]
    held_out = windows[::_HELD_OUT_STRIDE]
    del windows[::_HELD_OUT_STRIDE]
    return TokenWindows(windows, held_out)
