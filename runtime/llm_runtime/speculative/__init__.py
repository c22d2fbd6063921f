"""Speculative decoding without a draft model (lookahead), for any engine.

The drafter matches a sequence's suffix against the sequence itself and earlier completions, and
proposes the tokens that followed the match. The engine verifies them. Token sequences are stored as
strings, one character per token, to use Python's fast substring search.
"""

from llm_runtime.speculative.drafter import Drafter, get_step_cost_in_tokens

__all__ = ["Drafter", "get_step_cost_in_tokens"]
