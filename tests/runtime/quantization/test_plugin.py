import subprocess
import sys

LOAD_PLUGINS_SCRIPT = """
import os, sys
import vllm.engine.arg_utils  # the module that loads plugins in a real server
from vllm.plugins import load_general_plugins

environment = dict(os.environ)
load_general_plugins()
assert "llm_runtime.engines.vllm.plugin" in sys.modules
assert "llm_runtime.engines.vllm.quantization.configs" not in sys.modules
assert os.environ == environment
"""


def test_vllm_plugin_has_no_effect_without_quantization_mode():
    subprocess.run([sys.executable, "-c", LOAD_PLUGINS_SCRIPT], env={}, check=True)
