"""Stored usage, which routers write and `llmservice usage` reads."""
