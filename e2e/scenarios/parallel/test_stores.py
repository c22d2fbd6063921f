"""A model in an S3 bucket and in an OCI registry, changed under load."""

import shutil

from e2e.adapters import write_zero_adapter
from e2e.clients import build_chat_request
from e2e.pools import write_random_model
from e2e.stores import start_store_servers
from tests.support.llmservices import (
    build_small_service,
    get_container_ids,
    list_events,
    list_model_pods,
    wait_for_pods,
    wait_for_reason,
)
from tests.support.paths import POD_PROGRAMS_DIRECTORY
from tests.support.shell import wait_for
from tests.support.store_servers import REGISTRY_PASSWORD, S3_CREDENTIALS

NAME = "chat"
SERVER_FILE = "server.py"


def write_server(directory, model_id):
    """Make the fake runtime one of the model's files, so that a response identifies its version."""
    source = (POD_PROGRAMS_DIRECTORY / "fake_runtime.py").read_text()
    (directory / SERVER_FILE).write_text(
        f"import os\nos.environ['MODEL_ID'] = {model_id!r}\n{source}"
    )


def test_changed_object_and_move_to_registry_lose_no_request(
    kubectl, client, apply_fake_service, get_image
):
    def apply_model(model, replicas):
        apply_fake_service(
            NAME,
            {"AWS_EC2_METADATA_DISABLED": "true", "RESPONSE_SECONDS": "0.5"},
            model=model,
            command=["python3", f"/data/model/{SERVER_FILE}"],
            preflight=True,
            replicas=replicas,
            router={"replicas": 1},
        )

    def get_preflight():
        return kubectl.get("llm", NAME)["status"]["preflight"]

    with start_store_servers(kubectl, get_image("operator")) as stores:
        write_server(stores.model_directory, "original")
        s3_model = stores.upload_objects()
        apply_model(s3_model, replicas=1)
        wait_for_reason(kubectl, NAME, "Serving")
        original_fingerprint = get_preflight()["fingerprint"]

        with client.connect_to_service(NAME).run_steady_load() as results:
            results.wait_for_response_from("original")
            write_server(stores.model_directory, "changed")
            stores.upload_objects(stores.model_directory / SERVER_FILE)
            apply_model(s3_model, replicas=2)  # the second pod finds the change
            results.wait_for_response_from("changed")
            wait_for_reason(kubectl, NAME, "Serving")
            assert list_events(kubectl, NAME, "ModelFilesChanged")
            assert get_preflight()["fingerprint"] != original_fingerprint

            write_server(stores.model_directory, "artifact")
            apply_model(stores.push_artifact(), replicas=1)
            results.wait_for_response_from("artifact")
            wait_for_reason(kubectl, NAME, "Serving")
            wait_for_pods(kubectl, NAME, 1)
            assert get_preflight()["commit"].startswith("sha256:")

    assert results.errors == []
    assert set(results.success_counts) == {"original", "changed", "artifact"}
    objects = kubectl("get", "llm,events", "--output=json")
    assert not any(secret in objects for secret in (REGISTRY_PASSWORD, *S3_CREDENTIALS.values()))


def test_adapter_is_downloaded_into_the_running_pod(kubectl, client, get_image):
    def apply_model(model):
        variables = {"AWS_EC2_METADATA_DISABLED": "true"}
        spec = {"model": model, "image": "angel-deepspeed", "router": {"replicas": 1}}
        kubectl.apply(build_small_service(NAME, variables, preflight=True, **spec))
        wait_for_reason(kubectl, NAME, "Serving")

    def send_adapter_request():
        return client.connect_to_service(NAME).send(build_chat_request(model="sql"))

    with start_store_servers(kubectl, get_image("operator")) as stores:
        shutil.rmtree(stores.model_directory)
        write_random_model(stores.model_directory, seed=0)
        model = stores.upload_objects()
        apply_model(model)
        containers = get_container_ids(list_model_pods(kubectl, NAME))

        stores.upload_objects(*write_zero_adapter(stores.model_directory, "sql").iterdir())
        apply_model(model | {"adapters": [{"name": "sql", "path": "sql"}]})
        wait_for("the adapter", lambda: send_adapter_request().model == "sql")

        apply_model(model)
        wait_for("the removal", lambda: send_adapter_request().status == 404)
        assert get_container_ids(list_model_pods(kubectl, NAME)) == containers
