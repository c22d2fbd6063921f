# Required: where `make images push REGISTRY=...` put the images, such as registry.example/llm.
registry: ""
# The tag of every image. The default is the chart's appVersion.
tag: ""
# Names of pull secrets, for every pod that the chart or the operator creates. Each must exist in
# every namespace that has such a pod.
imagePullSecrets: []

# Maps each alias in an LLMService's spec.image to repositories in the registry.
images:
  angel-vllm:
    gpu: angel-vllm
    cpu: angel-vllm-cpu
  angel-deepspeed:
    gpu: angel-deepspeed
    cpu: angel-deepspeed-cpu

# The namespaces to watch. Empty means all. Otherwise the operator gets a Role in each and
# no ClusterRole, so it cannot create the PersistentVolumes for cfs and goosefs.
namespaces: []

crd:
  # The CRD is cluster-scoped. Disable this for every release but one.
  install: true

# How pods with spec.gpu request GPUs.
gpu:
  resourceName: nvidia.com/gpu
  productLabel: nvidia.com/gpu.product
  runtimeClassName: ""
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  # More names for spec.gpu.type, each with the product labels that it matches:
  #   A5000: [NVIDIA-RTX-A5000]
  types: {}
  # Whether pods may also run on TKE's serverless nodes, for the types that those offer with a
  # driver that is new enough for the image.
  serverless: true
  # The CUDA major version that those nodes' drivers support, as nvidia-smi shows it. With 0, it is
  # 12 for the L20 and 11 for the rest. angel-vllm needs 13, and angel-deepspeed 12.
  serverlessCudaMajor: 0

storage:
  # The only hosts that cfs, goosefs, s3, modelscope and oci may name. If empty, any host is
  # allowed, except for the first two in a namespace that enforces the restricted Pod Security level.
  allowedHosts: []
  # The COS driver's name for GooseFS-Lite, which mounts a bucket for pods that run as root. Its
  # example volume says lite; a driver built from its published source takes only goosefs-lite.
  liteMounter: lite
  # Keeps downloaded models on each node, so that the next pod there downloads nothing.
  nodeCache:
    enabled: true
    # Holds a directory for each namespace. Use the mount point of a fast disk, if nodes have one.
    path: /var/lib/llmservice/cache
    # The limit for each namespace on each node.
    sizeGib: 200
    # The share of the disk to leave available. By default, the kubelet evicts pods below 15%.
    minAvailablePercent: 20

operator:
  image: operator
  # Leader election keeps one replica active; the others are standbys.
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
  # A Secret in which each entry is an API key, named for its owner.
  keysSecret: ""
  # Lets a gateway with no keys have hosted models, or be exposed outside the cluster.
  allowAnonymous: false
  # A Secret whose entry api_endpoints.json lists hosted models.
  endpointsSecret: ""
  # Model aliases:
  #   chat: team-a/qwen
  aliases: {}
  # Rate limits per API key: requestsPerMinute, tokensPerMinute, concurrentRequests. To override:
  #   keys: [{name: batch, tokensPerMinute: 9000}]
  limits: {}
  moderation:
    # An OpenAI-style /v1/moderations that checks the playground's inputs and outputs.
    url: ""
    # A Secret whose "key" entry is the moderation API key.
    keySecret: ""
  # As in a container, such as for HTTPS_PROXY or the keys that api_endpoints.json leaves out.
  env: []
  envFrom: []
  votes:
    # Keeps the arena's votes on a PVC that outlives the release. This needs replicas: 1, and an
    # upgrade starts the new pod on the old pod's node if it can.
    persistent: true
    size: 1Gi
    # Empty selects the cluster's default StorageClass.
    storageClassName: ""
    # An existing PVC to use instead of creating one.
    existingClaim: ""
  replicas: 1
  # Timeout for a terminating pod to finish its in-flight requests.
  drainSeconds: 120
  service:
    type: ClusterIP
    annotations: {}
  ingress:
    # Setting this creates an Ingress.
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
  # The bearer token that routers and the gateway require for per-key metrics. With podMonitor, the
  # default is generated once. Set it if `helm template` renders the chart, as in Argo CD.
  token: ""
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: false
  # For the monitors, alerts and dashboard, where Prometheus or Grafana selects by label.
  labels: {}
