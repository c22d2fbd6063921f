"""The node cache, on a real kubelet in a namespace that admits only restricted pods."""

from llm_operator.kube.accessors import get_name
from tests.support.llmservices import list_model_pods, wait_for_pods, wait_for_reason
from tests.support.shell import wait_for

NAME, HUB_PORT, WEIGHT_BYTES = "chat", 8000, 20 * 2**20
START_HUB_SCRIPT = f"""
set -e
mkdir /tmp/hub
cp e2e/pods/fake_runtime.py /tmp/hub
head -c {WEIGHT_BYTES} /dev/urandom >/tmp/hub/model.safetensors
python3 -m e2e.pods.fake_hub 0.0.0.0 {HUB_PORT} /tmp/hub </dev/null >/tmp/hub.log 2>&1 &
"""
FILE_COUNT = 2


def test_second_and_replaced_pods_download_nothing(cluster, kubectl, client, apply_fake_service):
    def call_hub(path):
        return kubectl.fetch_from_pod(client.name, HUB_PORT, path)

    def hash_weights(pod, directory):
        return kubectl("exec", pod, "--", "sha256sum", f"{directory}/model.safetensors").split()[0]

    def get_reported_downloads():
        downloads = kubectl.get("llm", NAME).get("status", {}).get("downloads", [])
        return [download for download in downloads if "totalBytes" in download]

    kubectl(
        "label", "namespace", kubectl.namespace, "pod-security.kubernetes.io/enforce=restricted"
    )
    kubectl("exec", client.name, "--", "sh", "-c", START_HUB_SCRIPT)
    wait_for("the hub", lambda: call_hub("/pause"))
    hub_address = kubectl.get("pod", client.name)["status"]["podIP"]
    apply_fake_service(
        NAME,
        {"HF_ENDPOINT": f"http://{hub_address}:{HUB_PORT}", "MODEL_ID": NAME},
        model={"huggingface": {"id": "team/model"}},
        command=["python3", "/data/model/fake_runtime.py"],
        router={"replicas": 1},
        podTemplate={"spec": {"nodeSelector": {"kubernetes.io/hostname": cluster.list_nodes()[0]}}},
    )
    (download,) = wait_for("status.downloads", get_reported_downloads, timeout_seconds=300)
    assert download["totalBytes"] > WEIGHT_BYTES
    call_hub("/resume")
    wait_for_reason(kubectl, NAME, "Serving")
    (first_pod,) = map(get_name, list_model_pods(kubectl, NAME))
    assert "not using the node cache" not in kubectl("logs", first_pod, "--container=download")
    first_sent_bytes = int(call_hub("/sent-bytes"))
    assert first_sent_bytes >= download["totalBytes"]

    with client.connect_to_service(NAME).run_steady_load() as load:
        load.wait_for_response_from(NAME)
        kubectl("scale", f"llm/{NAME}", "--replicas=2")
        wait_for_pods(kubectl, NAME, 2)
        kubectl("delete", "pod", first_pod, "--timeout=2m")
        pods = wait_for_pods(kubectl, NAME, 2)
        load.wait_for_response_from(NAME)
    assert load.errors == []
    # Each new pod reads one byte of each file, to prove that it has access.
    assert int(call_hub("/sent-bytes")) - first_sent_bytes == len(pods) * FILE_COUNT
    assert {hash_weights(get_name(pod), "/data/model") for pod in pods} == {
        hash_weights(client.name, "/tmp/hub")
    }
