"""The runtime's settings, from flags, environment variables and the model directory.

`table` declares each setting once. `sources` parses flags and variables from that table, and
`reference` generates `--help` and the reference page from it. The operator and the CLI validate
with the same code as the runtime, so they report the same errors before a pod starts.
"""

from llm_core.settings.sources import apply_model_settings_file, read_settings
from llm_core.settings.table import Settings

__all__ = ["Settings", "apply_model_settings_file", "read_settings"]
