# Required: where `make images push REGISTRY=...` put the images, such as registry.example/llm.
registry: ""
# The tag of every image. The default is the chart's appVersion.
tag: ""
# Names of pull secrets, for every pod that the chart or the operator makes. Each must exist in
# every namespace that has such a pod.
imagePullSecrets: []

# What each short name in an LLMService's spec.image stands for, within the registry.
images:
  angel-vllm:
    gpu: angel-vllm
    cpu: angel-vllm-cpu
  angel-deepspeed:
    gpu: angel-deepspeed
    cpu: angel-deepspeed-cpu

# The namespaces to watch. With none, it is all of them. With any, the operator gets Roles there and
# no right in the cluster at large, so it cannot make the volumes for cfs and goosefs.
namespaces: []

crd:
  # The CRD is the cluster's. Turn this off for every release but one.
  install: true

# How pods with spec.gpu ask for their cards.
gpu:
  resourceName: nvidia.com/gpu
  productLabel: nvidia.com/gpu.product
  runtimeClassName: ""
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  # More names for spec.gpu.type, each with the product labels that it matches:
  #   4090: [NVIDIA-GeForce-RTX-4090]
  types: {}
  # Whether pods may also run on TKE's serverless nodes, for the types that those offer.
  serverless: true

storage:
  # The only hosts that cfs and goosefs may name. With none, any host may be named, except in a
  # namespace that enforces the restricted Pod Security level.
  allowedHosts: []
  # What the COS driver calls GooseFS-Lite. Its example volume says lite; a driver built from its
  # published source takes only goosefs-lite.
  liteMounter: lite

operator:
  image: operator
  # One holds the Lease and works; the others stand by.
  replicas: 2
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 512Mi}
  nodeSelector: {}
  tolerations: []

# The routers of every service. They run the operator's image.
router:
  resources:
    requests: {cpu: 50m, memory: 96Mi}
    limits: {memory: 768Mi}
  nodeSelector: {}
  tolerations: []

# One address for hosted models and for the services that set router.shared, with the playground.
gateway:
  enabled: false
  # A Secret in which each entry is a key, named for its owner.
  keysSecret: ""
  # Lets a gateway with no keys have hosted models, or be exposed outside the cluster.
  allowAnonymous: false
  # A Secret whose entry api_endpoints.json lists hosted models.
  endpointsSecret: ""
  # Bare names for models:
  #   chat: team-a/qwen
  aliases: {}
  # For each key: requestsPerMinute, tokensPerMinute, concurrentRequests.
  limits: {}
  moderation:
    # An OpenAI-style /v1/moderations that checks the playground's messages and replies.
    url: ""
    # A Secret whose entry named key is the key for it.
    keySecret: ""
  # As in a container, such as for HTTPS_PROXY or the keys that api_endpoints.json leaves out.
  env: []
  envFrom: []
  votes:
    # Keeps the arena's votes on a claim that outlives the release. SQLite takes one writer, so
    # this needs replicas: 1, and an upgrade leaves the gateway away for a moment.
    persistent: true
    size: 1Gi
    # The default is the cluster's.
    storageClassName: ""
    # A claim of your own, in place of the chart's.
    existingClaim: ""
  replicas: 1
  # How long a pod that is being stopped may take to finish its requests.
  drainSeconds: 120
  service:
    type: ClusterIP
    annotations: {}
  ingress:
    # There is an Ingress if this is set.
    host: ""
    className: ""
    tlsSecretName: ""
    # They override the defaults, which suit long streams on ingress-nginx.
    annotations: {}
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []

monitoring:
  # These two need the Prometheus Operator.
  podMonitor: false
  alerts: false
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: false
  # For all three, where Prometheus or Grafana selects by label.
  labels: {}
