"""Renders the chart with `helm template`."""

import yaml

from llm_operator.config import OperatorConfig
from tests.support.binaries import ensure_binary
from tests.support.paths import CHART_DIRECTORY
from tests.support.shell import run_command


def render_chart(*values, chart=CHART_DIRECTORY):
    settings = (f"--set={value}" for value in ("crd.install=false", *values))
    return list(
        yaml.safe_load_all(run_command(ensure_binary("helm"), "template", chart, *settings))
    )


def render_component(*values, component="operator"):
    """Render the chart, and return the manifests of `component` by kind."""
    return {
        manifest["kind"]: manifest
        for manifest in render_chart(*values)
        if manifest["metadata"]["labels"]["app.kubernetes.io/component"] == component
    }


def parse_operator_config(objects):
    return OperatorConfig.model_validate(
        yaml.safe_load(objects["ConfigMap"]["data"]["config.yaml"])
    )
