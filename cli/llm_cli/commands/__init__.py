"""One module per group of subcommands. They import what they call lazily; see `llm_cli`."""
