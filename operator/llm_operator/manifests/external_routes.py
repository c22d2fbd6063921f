"""Builds the Ingress and the HTTPRoute, which expose the same paths of the client Service."""

from collections.abc import Iterator

from llm_core.contracts.container import PORT
from llm_core.openai.protocol import NON_V1_PATHS
from llm_operator.api.exposure import HttpRouteSpec, IngressSpec
from llm_operator.api.llmservice import ObjectMeta
from llm_operator.kube.kinds import HTTP_ROUTE, INGRESS, SERVICE, KubeObject
from llm_operator.manifests.metadata import build_child, drop_empty_fields

_NGINX_STREAMING_ANNOTATIONS = {
    f"nginx.ingress.kubernetes.io/proxy-{name}": value
    for name, value in {
        "buffering": "off",
        "request-buffering": "off",
        "read-timeout": "3600",
        "send-timeout": "3600",
        "body-size": "0",  # the runtime enforces its own limit, with a clearer error
    }.items()
}
_HTTP_ROUTE_MATCH_TYPES = {"Prefix": "PathPrefix", "Exact": "Exact"}


def build_ingress(service: ObjectMeta, ingress: IngressSpec) -> KubeObject:
    backend = {"service": {"name": service.name, "port": {"number": PORT}}}
    paths = [
        {"path": path, "pathType": path_type, "backend": backend}
        for path, path_type in _iter_exposed_paths(ingress)
    ]
    secret = ingress.tls_secret_name
    spec = {
        "ingressClassName": ingress.class_name,
        "tls": [{"hosts": [ingress.host], "secretName": secret}] if secret else [],
        "rules": [{"host": ingress.host, "http": {"paths": paths}}],
    }
    annotations = _NGINX_STREAMING_ANNOTATIONS | ingress.annotations
    return build_child(INGRESS, service, drop_empty_fields(spec), annotations=annotations)


def build_http_route(service: ObjectMeta, route: HttpRouteSpec) -> KubeObject:
    rule = {
        "matches": [
            {"path": {"type": _HTTP_ROUTE_MATCH_TYPES[path_type], "value": path}}
            for path, path_type in _iter_exposed_paths(route)
        ],
        "backendRefs": [{"group": "", "kind": SERVICE.name, "name": service.name, "port": PORT}],
        "timeouts": drop_empty_fields({"request": route.request_timeout}),
    }
    spec = {
        "parentRefs": [parent.to_manifest() for parent in route.parent_refs],
        "hostnames": route.hostnames,
        "rules": [drop_empty_fields(rule)],
    }
    return build_child(HTTP_ROUTE, service, drop_empty_fields(spec), annotations=route.annotations)


def _iter_exposed_paths(route: IngressSpec | HttpRouteSpec) -> Iterator[tuple[str, str]]:
    """Yield each path and Ingress pathType. Routing the whole prefix could expose /metrics."""
    prefix = route.path.rstrip("/")
    yield f"{prefix}/v1", "Prefix"
    for path in NON_V1_PATHS:
        yield prefix + path, "Exact"
    if route.playground:
        yield f"{prefix}/playground", "Prefix"
        yield f"{prefix}/", "Exact"
        if prefix:
            yield prefix, "Exact"  # redirects to the trailing slash
