"""The variables that give a store's endpoint and credentials to the download and to preflight.

The model's container never gets them, since a model's own code may run there.
"""

from llm_core.model_files.stores.urls import DOCKER_CONFIG_VARIABLE
from llm_operator.api.model_source import ModelSpec
from llm_operator.api.store_sources import ModelScopeSource, OciSource, S3Source
from llm_operator.kube.kinds import KubeObject

_MODELSCOPE_ENDPOINT_VARIABLE = "MODELSCOPE_ENDPOINT"
_S3_ENDPOINT_VARIABLE = "AWS_ENDPOINT_URL_S3"  # AWS_ENDPOINT_URL would also redirect STS


def get_store_endpoints(env: list[KubeObject]) -> list[KubeObject]:
    names = (_MODELSCOPE_ENDPOINT_VARIABLE, _S3_ENDPOINT_VARIABLE)
    return [variable for variable in env if variable["name"] in names]


def add_store_env(env: list[KubeObject], model: ModelSpec) -> list[KubeObject]:
    """Return `env` with the store's variables. They take precedence, as the spec was validated."""
    store_env: list[KubeObject] = []
    match model.store:
        case S3Source() as s3:
            store_env = _build_s3_env(s3)
        case ModelScopeSource(endpoint=endpoint, token_secret_ref=token):
            store_env = [{"name": _MODELSCOPE_ENDPOINT_VARIABLE, "value": endpoint}]
            if token:
                store_env.append(_build_secret_env("MODELSCOPE_API_TOKEN", token.name, token.key))
        case OciSource(secret_name=str(secret_name)):
            store_env = [
                _build_secret_env(DOCKER_CONFIG_VARIABLE, secret_name, ".dockerconfigjson")
            ]
    names = {variable["name"] for variable in store_env}
    return [*(variable for variable in env if variable["name"] not in names), *store_env]


def _build_s3_env(s3: S3Source) -> list[KubeObject]:
    env: list[KubeObject] = (
        [{"name": _S3_ENDPOINT_VARIABLE, "value": s3.endpoint}]
        if s3.endpoint
        else [{"name": _S3_ENDPOINT_VARIABLE}, {"name": "AWS_ENDPOINT_URL"}]  # empty
    )
    if s3.region:
        env.append({"name": "AWS_DEFAULT_REGION", "value": s3.region})
    if s3.secret_name:
        env += (
            _build_secret_env(name, s3.secret_name, name)
            for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
        )
        env[-1]["valueFrom"]["secretKeyRef"]["optional"] = True
    return env


def _build_secret_env(name: str, secret_name: str, key: str) -> KubeObject:
    return {"name": name, "valueFrom": {"secretKeyRef": {"name": secret_name, "key": key}}}
