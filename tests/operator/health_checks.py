"""Evaluates the health checks in gitops/ by the rules of Argo CD and of Flux."""

import yaml
from cel_expr_python import cel
from lupa.lua51 import LuaRuntime

from tests.support.paths import REPOSITORY_ROOT

PROGRESSING = ("Progressing", "InProgress")
SUSPENDED = ("Suspended", "InProgress")
HEALTHY = ("Healthy", "Current")
DEGRADED = ("Degraded", "Failed")

_ARGO_CD_PATCH, _FLUX_PATCH = (
    yaml.safe_load((REPOSITORY_ROOT / "gitops" / name).read_text())
    for name in ("argocd-cm.yaml", "flux-kustomization.yaml")
)


def assess_health(resource):
    """Return Argo CD's health status and Flux's."""
    return run_argo_cd_check(resource)["status"], _run_flux_check(resource)


def run_argo_cd_check(resource):
    """Argo CD runs Lua 5.1, with the resource in `obj` and without these libraries."""
    group = resource["apiVersion"].partition("/")[0]
    script = _ARGO_CD_PATCH["data"][f"resource.customizations.health.{group}_{resource['kind']}"]
    lua = LuaRuntime()
    lua.execute("string, math, io, debug, coroutine = nil")
    lua.globals().obj = lua.table_from(resource, recursive=True)
    return dict(lua.execute(script))


def _run_flux_check(resource):
    """Flux compares the generations, then takes the first expression that is true."""
    (check,) = (
        check
        for check in _FLUX_PATCH["spec"]["healthCheckExprs"]
        if (check["apiVersion"], check["kind"]) == (resource["apiVersion"], resource["kind"])
    )
    generation = resource["metadata"]["generation"]
    if resource.get("status", {}).get("observedGeneration", generation) != generation:
        return "InProgress"
    environment = cel.NewEnv(variables=dict.fromkeys(resource, cel.Type.DYN))
    for name, result in (("failed", "Failed"), ("current", "Current")):
        value = environment.compile(check[name]).eval(data=resource).value()
        assert isinstance(value, bool), value
        if value:
            return result
    return "InProgress"
