"""The `llmservice` command.

Each subcommand parses its arguments, calls the operator, gateway or runtime package, and prints
the result. Those packages are imported inside the subcommand, so that `--help` starts quickly and
the base install works without the runtime's dependencies.
"""
