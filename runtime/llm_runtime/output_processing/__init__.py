"""Conversion of an engine's token ids to the text of a completion.

Each choice has an `OutputProcessor`, which detokenizes incrementally, applies stop strings, aligns
logprobs with the text and runs the reasoning and tool call parser. A non-streaming response merges
the deltas that a stream would send, so both have the same content.
"""
