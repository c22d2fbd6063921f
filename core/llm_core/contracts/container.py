"""The ports and paths that a model image and its pod spec must agree on."""

PORT = 8501
PUBLIC_PORT = 8502
MODEL_PATH = "/data/model"
ADAPTERS_PATH = "/data/adapters"
LIVENESS_PATH = "/health"
READINESS_PATH = "/ready"
PROBE_PATHS = (LIVENESS_PATH, READINESS_PATH)
# On READINESS_PATH, while new requests wait for an engine's restart. Routers prefer other replicas.
PAUSED_HEADER = "x-llmservice-paused"
# Names a file with the replica's restart group: group N restarts its engine after group N - 1.
RESTART_GROUP_FILE_VARIABLE = "LLMSERVICE_RESTART_GROUP_FILE"
TERMINATION_LOG = "/dev/termination-log"
