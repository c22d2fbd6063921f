# Generated from llm_operator.api by `make crds`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: llmservices.llmservice.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: llmservice.dev
  scope: Namespaced
  names:
    kind: LLMService
    plural: llmservices
    singular: llmservice
    shortNames:
    - llm
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
        labelSelectorPath: .status.selector
    additionalPrinterColumns:
    - name: Model
      type: string
      jsonPath: .status.model
    - name: Image
      type: string
      jsonPath: .status.image
    - name: GPUs
      type: string
      jsonPath: .status.gpus
    - name: Ready
      type: integer
      jsonPath: .status.readyReplicas
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: URL
      type: string
      jsonPath: .status.url
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    - name: Pool
      type: string
      jsonPath: .spec.pool
      priority: 1
    schema:
      openAPIV3Schema:
        description: A model directory served as an OpenAI-compatible endpoint.
        properties:
          metadata:
            type: object
          status:
            properties:
              observedGeneration:
                type: integer
                description: The metadata.generation that this status describes.
              restartedAt:
                type: string
                description: The latest `llmservice restart` that this status reflects.
              phase:
                enum:
                - Pending
                - Starting
                - Ready
                - Idle
                - Failed
                - Stopped
                type: string
                description: A summary of the Ready condition.
              url:
                type: string
                description: The base URL for OpenAI clients inside the cluster.
              model:
                type: string
                description: The model that ready replicas serve, or with none ready, the one that new
                  pods load. While several versions serve, their values are separated by commas, also
                  in gpus and image.
              desiredModel:
                type: string
                description: The model in the spec, if different.
              adapters:
                items:
                  type: string
                type: array
                description: The LoRA adapters that those pods are given. A change reaches them within
                  seconds.
              adapterSets:
                items:
                  properties:
                    key:
                      description: Identifies the version whose pods load these adapters.
                      type: string
                    paths:
                      additionalProperties:
                        type: string
                      description: Each adapter's directory within the source, by name.
                      type: object
                    commit:
                      type: string
                      description: The Hub commit or the OCI digest from which they are downloaded.
                  required:
                  - key
                  - paths
                  type: object
                type: array
                description: The adapters that last passed preflight, for each version whose adapters
                  change in place.
              gpus:
                type: string
                description: The GPUs of each of those pods, or CPU.
              image:
                type: string
                description: The image of those pods.
              newerImage:
                type: string
                description: The installation's image, if different. `llmservice restart --upgrade` applies
                  it.
              replicas:
                type: integer
                description: Current replicas, of any version.
              desiredReplicas:
                type: integer
                description: Desired replica count.
              readyReplicas:
                type: integer
                description: Ready replicas, of any version.
              selector:
                type: string
                description: The label selector of the model's pods.
              downloads:
                items:
                  properties:
                    pod:
                      description: The pod's name.
                      type: string
                    downloadedBytes:
                      type: integer
                      description: The bytes that are on the node, including cached ones. Unset if the
                        pod did not respond.
                    totalBytes:
                      type: integer
                      description: The size of the model's files.
                  required:
                  - pod
                  type: object
                type: array
                description: The progress of up to 16 pods that are downloading the model.
              preflight:
                properties:
                  subject:
                    description: A hash of the checked spec fields.
                    type: string
                  fits:
                    description: The status of the ModelFits condition.
                    enum:
                    - 'True'
                    - 'False'
                    - Unknown
                    type: string
                  reason:
                    description: The machine-readable result.
                    type: string
                  message:
                    description: The human-readable result and suggested fix.
                    type: string
                  since:
                    description: When preflight started, or first produced this result.
                    format: date-time
                    type: string
                  architecture:
                    type: string
                    description: The model architecture, from its config.json.
                  parameters:
                    type: string
                    description: The parameter count, such as 13.9B.
                  context:
                    type: integer
                    description: The estimated maximum context length that fits, in tokens.
                  commit:
                    type: string
                    description: The Hub commit or the OCI digest that every pod of the version downloads.
                  fingerprint:
                    type: string
                    description: A hash of the model files in any other source. Pods exit on a mismatch.
                  baseFingerprint:
                    type: string
                    description: The fingerprint without spec.model.adapters, for pods whose adapters
                      change in place.
                  loraRank:
                    type: integer
                    description: The largest rank of the adapters.
                  loraEmbeddings:
                    type: boolean
                    description: Set if an adapter changes the embeddings or the output head.
                  hasUnpinnedFiles:
                    type: boolean
                    description: Set if the settings select files that neither covers, so each pod reports
                      a fingerprint.
                  recheckWhenScheduled:
                    type: boolean
                    description: Set if the Job could not be scheduled, which left the model files unpinned.
                      Once a pod of the version is scheduled, preflight runs once more, unless the version
                      has been ready.
                  shape:
                    description: The computed pod sizing.
                    properties:
                      gpuCount:
                        type: integer
                        description: GPUs per pod, if spec.gpu.count is unset.
                      memoryMib:
                        type: integer
                        description: The memory that a CPU-only pod needs, in MiB.
                      kvOffloadMib:
                        type: integer
                        description: The host memory that KV_OFFLOAD_GIB uses per pod, in MiB.
                      env:
                        additionalProperties:
                          type: string
                        description: Runtime settings that the spec leaves unset.
                        type: object
                    type: object
                    default: {}
                  sizedFor:
                    type: string
                    description: A hash of the model and hardware. While unchanged, a version without
                      preflight reuses shape.
                required:
                - subject
                - fits
                - reason
                - message
                - since
                type: object
                description: The preflight result.
              rollout:
                properties:
                  version:
                    description: 'The newest version rolled out: a hash of the spec fields that affect
                      pods.'
                    type: string
                  strategy:
                    description: The strategy requested in the spec.
                    type: string
                  inPlace:
                    default: false
                    description: Whether an old pod is stopped before its replacement starts.
                    type: boolean
                  readyVersion:
                    type: string
                    description: The last version that was ready, which a rollback restores.
                  progress:
                    default: 0
                    description: The peak ready replica count of this version during the rollout.
                    type: integer
                  placed:
                    default: 0
                    description: The peak scheduled replica count while pods of another version remained.
                    type: integer
                  shortOfRoom:
                    default: false
                    description: Whether insufficient cluster capacity caps replicas at placed until the
                      rollout completes.
                    type: boolean
                  since:
                    format: date-time
                    type: string
                    description: When the rollout last progressed. The progress deadline starts here.
                  rolledBack:
                    properties:
                      reason:
                        description: The machine-readable cause.
                        type: string
                      message:
                        description: The human-readable cause and suggested fix.
                        type: string
                      time:
                        description: When it was first observed.
                        format: date-time
                        type: string
                      log:
                        type: string
                        description: 'The last 2,048 characters of the failed container''s termination
                          message: the runtime''s error, or else the tail of the log.'
                    required:
                    - reason
                    - message
                    - time
                    type: object
                    description: Why the version was rolled back, if it was.
                  poolVersion:
                    type: string
                    description: The pool's ready version when a trial load failed. The next one repeats
                      the trial.
                  repinnedFingerprints:
                    items:
                      type: string
                    type: array
                    description: Fingerprints of changed files that the restored version was pinned to,
                      until its pods are all ready. None of them starts another revision.
                  needsTrial:
                    default: false
                    description: Whether the version is untested. If scaled to zero, one trial replica
                      starts.
                    type: boolean
                  trialDeferred:
                    properties:
                      reason:
                        description: The machine-readable cause.
                        type: string
                      message:
                        description: The human-readable cause and suggested fix.
                        type: string
                      time:
                        description: When it was first observed.
                        format: date-time
                        type: string
                      log:
                        type: string
                        description: 'The last 2,048 characters of the failed container''s termination
                          message: the runtime''s error, or else the tail of the log.'
                    required:
                    - reason
                    - message
                    - time
                    type: object
                    description: Why the trial replica could not be scheduled. The next request starts
                      the version.
                  canary:
                    properties:
                      id:
                        description: Identifies this canary, so that a promotion applies to no later one.
                        type: string
                      phase:
                        enum:
                        - Starting
                        - Running
                        - Paused
                        - Promoting
                        type: string
                        default: Starting
                        description: 'Starting: the step''s replicas are not ready. Running: the step
                          ends at stepEndTime. Paused: it waits for `llmservice promote`. Promoting: the
                          remaining old pods are being replaced.'
                      step:
                        default: 1
                        description: The current step, from 1.
                        type: integer
                      stepCount:
                        description: The number of steps.
                        type: integer
                      targetWeight:
                        description: The step's weight.
                        type: integer
                      weight:
                        default: 0
                        description: The weight that routers apply. It rises to targetWeight as replicas
                          become ready.
                        type: integer
                      analysisStep:
                        default: 1
                        description: The step at which the statistics were last reset.
                        type: integer
                      stepStartTime:
                        format: date-time
                        type: string
                        description: When the step's replicas became ready.
                      stepEndTime:
                        format: date-time
                        type: string
                        description: When the step's pauseSeconds expire.
                    required:
                    - id
                    - stepCount
                    - targetWeight
                    type: object
                    description: The canary's progress. Unset once the version is ready or rolled back.
                required:
                - version
                - strategy
                type: object
                description: The pods' version and the rollout state.
              versions:
                items:
                  properties:
                    version:
                      description: The version, as in rollout.version and the x-llmservice-version header.
                      type: string
                    role:
                      description: Stable or Canary.
                      enum:
                      - Stable
                      - Canary
                      type: string
                    model:
                      description: The version's model.
                      type: string
                    weight:
                      description: Its percentage of the conversations.
                      type: integer
                    readyReplicas:
                      type: integer
                      description: Its ready replicas. Unset with spec.pool.
                    requests:
                      default: 0
                      description: Its requests since rollout.canary.analysisStep began.
                      type: integer
                    errors:
                      default: 0
                      description: How many of those failed, even if a retry succeeded.
                      type: integer
                    latencyPercent:
                      additionalProperties:
                        type: integer
                      type: object
                      description: 'The canary''s latency as a percentage of the stable version''s: ttft
                        (time to first token), tpot (time per output token) and e2e (non-streaming responses).'
                  required:
                  - version
                  - role
                  - model
                  - weight
                  type: object
                type: array
                description: During a canary, the stable and the new version.
              readyModel:
                properties:
                  version:
                    description: The version, as in rollout.readyVersion.
                    type: string
                  path:
                    description: The model directory within the pool's storage.
                    type: string
                  descriptor:
                    description: The directories, fingerprint and settings that routers send to the pool's
                      pods.
                    type: string
                  modelIds:
                    description: The served names of the model and its adapters.
                    items:
                      type: string
                    type: array
                required:
                - version
                - path
                - descriptor
                - modelIds
                type: object
                description: With spec.pool, the last version that loaded, which serves the requests.
              fileChange:
                properties:
                  specDigest:
                    description: A hash of the spec under which the files changed.
                    type: string
                  fingerprint:
                    type: string
                    description: The mismatched fingerprint that a pod found. Unset if the new version
                      only reruns a preflight whose Job was unschedulable, or does without the node cache.
                  earlierFingerprints:
                    items:
                      type: string
                    type: array
                    description: Those found since the last completed rollout. None of them starts another
                      version.
                  count:
                    description: How many changes have been detected. Each one starts a new version.
                    type: integer
                  previousCheck:
                    format: date-time
                    type: string
                    description: When preflight checked the files that were replaced.
                  nodeCacheError:
                    type: string
                    description: Why the node cache could not be used, if the new version only does without
                      it.
                required:
                - specDigest
                - count
                type: object
                description: The last model file change that a pod detected, or the rerun of a preflight
                  whose Job was unschedulable.
              autoscaling:
                properties:
                  replicas:
                    description: The autoscaler's desired replica count.
                    type: integer
                  lull:
                    properties:
                      since:
                        description: When the window started.
                        format: date-time
                        type: string
                      replicas:
                        description: 'The highest recommended replica count in the window: the scale-down
                          target.'
                        type: integer
                    required:
                    - since
                    - replicas
                    type: object
                    description: The scale-down stabilization window, open while load needs fewer replicas.
                  idleSince:
                    format: date-time
                    type: string
                    description: Since when a replica has been ready with no in-flight requests reported.
                required:
                - replicas
                type: object
                description: The autoscaler's desired replicas and timers.
              lastScaleTime:
                format: date-time
                type: string
                description: When desiredReplicas last changed.
              history:
                items:
                  properties:
                    revision:
                      description: The number that `llmservice rollback --to-revision` takes.
                      type: integer
                    version:
                      description: The version, as in rollout.readyVersion.
                      type: string
                    time:
                      description: When it became ready.
                      format: date-time
                      type: string
                    model:
                      type: string
                      description: The model that it served.
                    spec:
                      type: string
                      description: The spec fields that a rollback restores, as JSON. Unset if that exceeds
                        32 KiB.
                    image:
                      type: string
                      description: The image of its pods.
                    commit:
                      type: string
                      description: The commit that preflight resolved.
                    fingerprint:
                      type: string
                      description: The hash of the model files that preflight read.
                    restartedAt:
                      type: string
                      description: Its spec.restartedAt.
                    restartAnnotations:
                      additionalProperties:
                        type: string
                      type: object
                      description: Its annotations from `llmservice restart`.
                  required:
                  - revision
                  - version
                  - time
                  type: object
                type: array
                description: The last 10 revisions that were ready, oldest first.
              lastFailure:
                properties:
                  reason:
                    description: The machine-readable cause.
                    type: string
                  message:
                    description: The human-readable cause and suggested fix.
                    type: string
                  time:
                    description: When it was first observed.
                    format: date-time
                    type: string
                  log:
                    type: string
                    description: 'The last 2,048 characters of the failed container''s termination message:
                      the runtime''s error, or else the tail of the log.'
                required:
                - reason
                - message
                - time
                type: object
                description: The most recent failure. Retained after pod deletion and after recovery.
              conditions:
                description: 'Ready: the current spec is serving, or is scaled to zero. Available: a replica
                  serves, or will start on demand. Progressing: pods are starting, with no known failure.
                  ModelFits: the preflight result. RouteAccepted, with spec.httpRoute: its Gateways accept
                  the HTTPRoute. KeyLimitsIgnored, only while true: a name in router.limits.keys matches
                  no API key.'
                items:
                  properties:
                    type:
                      description: The aspect that it describes, such as Ready.
                      type: string
                    status:
                      description: True, False or Unknown.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: The machine-readable cause.
                      type: string
                    message:
                      description: The human-readable cause and suggested fix.
                      type: string
                    observedGeneration:
                      description: The metadata.generation that this status describes.
                      type: integer
                    lastTransitionTime:
                      description: When the status last changed.
                      format: date-time
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - observedGeneration
                  - lastTransitionTime
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
            type: object
            default:
              observedGeneration: -1
            description: The last observed state.
          spec:
            properties:
              image:
                default: angel-vllm
                description: angel-vllm or angel-deepspeed, aliases for the installation's GPU or CPU
                  image, or a full image reference.
                maxLength: 512
                pattern: ^[!-~]+$
                type: string
              model:
                properties:
                  cfs:
                    properties:
                      host:
                        description: The mount target's IPv4 address or host name.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                      path:
                        default: /
                        description: The file system directory to mount.
                        maxLength: 1024
                        pattern: ^/[-A-Za-z0-9_./]*$
                        type: string
                        x-kubernetes-validations:
                        - message: must not contain '..'; use a normalized path
                          rule: '!(''/'' + self + ''/'').contains(''/../'')'
                      fsid:
                        pattern: ^[A-Za-z0-9]{1,64}$
                        type: string
                        description: The FSID in the console's mount command, not the cfs-... ID. Required
                          for Turbo and for NFSv3 on CFS.
                      version:
                        enum:
                        - 3
                        - 4
                        type: integer
                        description: The NFS version. The default is 3 with an fsid, and 4 without.
                      turbo:
                        default: false
                        description: Whether this is a CFS Turbo file system.
                        type: boolean
                    required:
                    - host
                    type: object
                    x-kubernetes-validations:
                    - message: turbo needs an fsid, and has no NFS version
                      rule: '!self.turbo || has(self.fsid) && !has(self.version)'
                    description: A CFS or CFS Turbo file system, or any other NFS server.
                  goosefs:
                    properties:
                      bucket:
                        maxLength: 128
                        pattern: ^[a-z0-9][-a-z0-9]*-[0-9]+$
                        type: string
                        description: A COS bucket, as NAME-APPID.
                      url:
                        maxLength: 128
                        pattern: ^https?://cos\.[-a-z0-9]+\.myqcloud\.com$
                        type: string
                        description: The bucket's endpoint, such as https://cos.ap-guangzhou.myqcloud.com.
                      secretName:
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                        description: A Secret with the bucket's SecretId and SecretKey, in the service's
                          namespace.
                      masters:
                        items:
                          maxLength: 259
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*:[0-9]{1,5}$
                          type: string
                        maxItems: 9
                        minItems: 1
                        type: array
                        description: The journal addresses of a GooseFS cluster's masters, each as HOST:PORT.
                      path:
                        default: /
                        description: The bucket or cluster directory to mount.
                        maxLength: 1024
                        pattern: ^/[-A-Za-z0-9_./]*$
                        type: string
                        x-kubernetes-validations:
                        - message: must not contain '..'; use a normalized path
                          rule: '!(''/'' + self + ''/'').contains(''/../'')'
                    type: object
                    x-kubernetes-validations:
                    - message: set exactly one of bucket and masters
                      rule: '[has(self.bucket), has(self.masters)].exists_one(given, given)'
                    - message: bucket, url and secretName must be set together
                      rule: has(self.bucket) == has(self.url) && has(self.bucket) == has(self.secretName)
                    description: A COS bucket, or a GooseFS cluster.
                  pvc:
                    properties:
                      claimName:
                        description: The claim's name, in the service's namespace.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                    required:
                    - claimName
                    type: object
                    description: An existing PersistentVolumeClaim.
                  hostPath:
                    properties:
                      path:
                        description: A directory that must exist on every eligible node.
                        maxLength: 1024
                        pattern: ^[^\x00-\x1f]*$
                        type: string
                        x-kubernetes-validations:
                        - message: must not contain '..'; use a normalized path
                          rule: '!(''/'' + self + ''/'').contains(''/../'')'
                        - message: must start with '/'
                          rule: self.startsWith('/')
                    required:
                    - path
                    type: object
                    description: A directory on the node. The baseline and restricted Pod Security levels
                      forbid this.
                  huggingface:
                    properties:
                      id:
                        description: The repository, such as Qwen/Qwen2.5-7B-Instruct.
                        maxLength: 193
                        pattern: ^[A-Za-z0-9_][-A-Za-z0-9_.]*(/[A-Za-z0-9_][-A-Za-z0-9_.]*)?$
                        type: string
                      revision:
                        maxLength: 255
                        pattern: ^[A-Za-z0-9_][-A-Za-z0-9_.]*(/[A-Za-z0-9_][-A-Za-z0-9_.]*)*$
                        type: string
                        description: A branch, tag or commit. Defaults to main. Each version is pinned
                          to one commit.
                      tokenSecretRef:
                        properties:
                          name:
                            description: The Secret's name, in the service's namespace.
                            maxLength: 253
                            pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                            type: string
                          key:
                            default: token
                            description: The key that holds the token.
                            maxLength: 253
                            pattern: ^\.?[-A-Za-z0-9_][-A-Za-z0-9_.]*$
                            type: string
                        required:
                        - name
                        type: object
                        description: An access token, for a gated or private repository.
                    required:
                    - id
                    type: object
                    description: A Hugging Face Hub repository, which pods download through the node cache.
                  s3:
                    properties:
                      bucket:
                        description: The bucket's name. On COS it is NAME-APPID.
                        pattern: ^[a-z0-9][-a-z0-9.]{1,61}[a-z0-9]$
                        type: string
                      endpoint:
                        maxLength: 270
                        pattern: ^https?://[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*(:[0-9]{1,5})?/?$
                        type: string
                        description: The service's URL without the bucket, such as https://cos.ap-guangzhou.myqcloud.com.
                          Defaults to Amazon S3.
                      region:
                        pattern: ^[A-Za-z0-9][-A-Za-z0-9]{0,62}$
                        type: string
                        description: The bucket's region, such as us-west-2.
                      secretName:
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                        description: A Secret with AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and optionally
                          AWS_SESSION_TOKEN. Without it, pods use their workload identity, or else anonymous
                          access.
                    required:
                    - bucket
                    type: object
                    description: A bucket of Amazon S3, or of a compatible service such as COS, OSS or
                      MinIO.
                  modelscope:
                    properties:
                      id:
                        description: The repository, such as Qwen/Qwen2.5-7B-Instruct.
                        maxLength: 193
                        pattern: ^[A-Za-z0-9_][-A-Za-z0-9_.]*/[A-Za-z0-9_][-A-Za-z0-9_.]*$
                        type: string
                      revision:
                        maxLength: 255
                        pattern: ^[A-Za-z0-9_][-A-Za-z0-9_.]*(/[A-Za-z0-9_][-A-Za-z0-9_.]*)*$
                        type: string
                        description: A branch or tag. Defaults to master.
                      endpoint:
                        default: https://modelscope.cn
                        description: The site's URL.
                        maxLength: 270
                        pattern: ^https?://[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*(:[0-9]{1,5})?/?$
                        type: string
                      tokenSecretRef:
                        properties:
                          name:
                            description: The Secret's name, in the service's namespace.
                            maxLength: 253
                            pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                            type: string
                          key:
                            default: token
                            description: The key that holds the token.
                            maxLength: 253
                            pattern: ^\.?[-A-Za-z0-9_][-A-Za-z0-9_.]*$
                            type: string
                        required:
                        - name
                        type: object
                        description: An access token, for a private repository.
                    required:
                    - id
                    type: object
                    description: A ModelScope repository.
                  oci:
                    properties:
                      reference:
                        description: The artifact, as HOST/REPOSITORY:TAG or HOST/REPOSITORY@sha256:HEX.
                        maxLength: 512
                        pattern: ^[a-z0-9][-a-z0-9]*((\.[a-z0-9][-a-z0-9]*)+(:[0-9]{1,5})?|:[0-9]{1,5})(/[a-z0-9]+([-._]+[a-z0-9]+)*)+(:[A-Za-z0-9_][-A-Za-z0-9_.]{0,127})?(@sha256:[0-9a-f]{64})?$
                        type: string
                      secretName:
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                        description: A pull secret, of the type kubernetes.io/dockerconfigjson.
                      plainHttp:
                        default: false
                        description: Whether to connect without TLS, which exposes the credentials to
                          the network.
                        type: boolean
                    required:
                    - reference
                    type: object
                    description: 'An artifact in an OCI registry: files pushed with ORAS, or a CNCF ModelPack.'
                  path:
                    default: /
                    description: The model directory within the source, mounted read-only at /data/model.
                    maxLength: 1024
                    pattern: ^[^\x00-\x1f]*$
                    type: string
                    x-kubernetes-validations:
                    - message: must not contain '..'; use a normalized path
                      rule: '!(''/'' + self + ''/'').contains(''/../'')'
                  basePath:
                    maxLength: 1024
                    pattern: ^[^\x00-\x1f]*$
                    type: string
                    x-kubernetes-validations:
                    - message: must not contain '..'; use a normalized path
                      rule: '!(''/'' + self + ''/'').contains(''/../'')'
                    description: The base model's directory within the source, when path is a PEFT adapter.
                  adapters:
                    description: LoRA adapters to serve with the model.
                    items:
                      properties:
                        name:
                          description: The model name that selects this adapter in requests.
                          pattern: ^[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$
                          type: string
                          x-kubernetes-validations:
                          - message: '''model'' always means the served model; give the adapter another
                              name'
                            rule: self != 'model'
                        path:
                          description: The adapter's directory within the source.
                          maxLength: 1024
                          pattern: ^[^\x00-\x1f]*$
                          type: string
                          x-kubernetes-validations:
                          - message: must not contain '..'; use a normalized path
                            rule: '!(''/'' + self + ''/'').contains(''/../'')'
                      required:
                      - name
                      - path
                      type: object
                    maxItems: 64
                    type: array
                    x-kubernetes-list-map-keys:
                    - name
                    x-kubernetes-list-type: map
                type: object
                description: 'The model files: one storage source and a directory within it. With pool,
                  no source.'
                x-kubernetes-validations:
                - message: set exactly one of cfs, goosefs, pvc, hostPath, huggingface, s3, modelscope
                    and oci
                  rule: size([has(self.cfs), has(self.goosefs), has(self.pvc), has(self.hostPath), has(self.huggingface),
                    has(self.s3), has(self.modelscope), has(self.oci)].filter(given, given)) <= 1
              pool:
                maxLength: 63
                pattern: ^[a-z]([-a-z0-9]{0,61}[a-z0-9])?$
                type: string
                description: An LLMPool in this namespace, whose pods serve the model. The service then
                  has no pods.
              gpu:
                properties:
                  type:
                    pattern: ^[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$
                    type: string
                    description: A GPU type such as A10, A100-80GB or H100, a common alias, or the exact
                      value of the nodes' GPU product label. Defaults to any GPU.
                  count:
                    maximum: 64
                    minimum: 1
                    type: integer
                    description: GPUs per pod. Defaults to the count that preflight computes.
                type: object
                description: The GPUs of each pod. If unset, the model runs on the CPU.
              replicas:
                default: 1
                description: Number of model replicas. Ignored while autoscaling is set.
                maximum: 10000
                minimum: 0
                type: integer
              autoscaling:
                properties:
                  minReplicas:
                    default: 1
                    description: Minimum replicas. 0 enables scale-to-zero when idle; a request scales
                      back up.
                    maximum: 10000
                    minimum: 0
                    type: integer
                  maxReplicas:
                    description: Maximum replicas.
                    maximum: 10000
                    minimum: 1
                    type: integer
                  targetConcurrency:
                    default: 16
                    description: Target running plus queued requests per replica. Exceeding it scales
                      up.
                    maximum: 100000
                    minimum: 1
                    type: integer
                  idleSeconds:
                    default: 600
                    description: 'With minReplicas: 0, the idle timeout before scaling to zero.'
                    maximum: 604800
                    minimum: 1
                    type: integer
                required:
                - maxReplicas
                type: object
                x-kubernetes-validations:
                - message: minReplicas must not exceed maxReplicas
                  rule: self.minReplicas <= self.maxReplicas
                description: Scales replicas with the request load, optionally to zero.
              nodes:
                default: 1
                description: Pods per replica. Above 1, vLLM runs multi-node distributed inference.
                maximum: 64
                minimum: 1
                type: integer
              env:
                description: Environment variables, as in a container, including runtime settings.
                items:
                  properties:
                    name:
                      description: The variable's name.
                      maxLength: 253
                      pattern: ^[ -<>-~]+$
                      type: string
                    value:
                      type: string
                      description: The value. Quote numbers.
                    valueFrom:
                      properties:
                        secretKeyRef:
                          properties:
                            name:
                              description: The object's name, in the service's namespace.
                              maxLength: 253
                              pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                              type: string
                            optional:
                              type: boolean
                              description: Whether pods may start without it.
                            key:
                              description: The key to read.
                              maxLength: 253
                              pattern: ^\.?[-A-Za-z0-9_][-A-Za-z0-9_.]*$
                              type: string
                          required:
                          - name
                          - key
                          type: object
                          description: A key of a Secret. The kubelet reads it; the operator cannot.
                        configMapKeyRef:
                          properties:
                            name:
                              description: The object's name, in the service's namespace.
                              maxLength: 253
                              pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                              type: string
                            optional:
                              type: boolean
                              description: Whether pods may start without it.
                            key:
                              description: The key to read.
                              maxLength: 253
                              pattern: ^\.?[-A-Za-z0-9_][-A-Za-z0-9_.]*$
                              type: string
                          required:
                          - name
                          - key
                          type: object
                          description: A key of a ConfigMap.
                        fieldRef:
                          properties:
                            fieldPath:
                              description: The pod's field, such as metadata.name.
                              maxLength: 253
                              minLength: 1
                              type: string
                          required:
                          - fieldPath
                          type: object
                          description: A field of the pod.
                        resourceFieldRef:
                          properties:
                            resource:
                              description: The container's resource, such as limits.cpu.
                              maxLength: 253
                              minLength: 1
                              type: string
                            divisor:
                              minimum: 0
                              pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                              x-kubernetes-int-or-string: true
                              description: The value's unit. Defaults to 1.
                          required:
                          - resource
                          type: object
                          description: A request or limit of the container.
                      type: object
                      x-kubernetes-validations:
                      - message: set exactly one of secretKeyRef, configMapKeyRef, fieldRef and resourceFieldRef
                        rule: '[has(self.secretKeyRef), has(self.configMapKeyRef), has(self.fieldRef),
                          has(self.resourceFieldRef)].exists_one(given, given)'
                      description: A source for the value.
                  required:
                  - name
                  type: object
                  x-kubernetes-validations:
                  - message: set value or valueFrom, not both
                    rule: '!(has(self.value) && has(self.valueFrom))'
                  - message: QUANTIZATION must be none, ifq, ifq_nf4, fp8, smoothquant or auto
                    rule: self.name != 'QUANTIZATION' || !has(self.value) || self.value in ['', 'none',
                      'ifq', 'ifq_nf4', 'fp8', 'smoothquant', 'auto'] || self.value.startsWith('$(')
                maxItems: 256
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              envFrom:
                description: Secrets and ConfigMaps providing environment variables, as in a container.
                items:
                  properties:
                    secretRef:
                      properties:
                        name:
                          description: The object's name, in the service's namespace.
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                          type: string
                        optional:
                          type: boolean
                          description: Whether pods may start without it.
                      required:
                      - name
                      type: object
                      description: A Secret whose keys all become variables.
                    configMapRef:
                      properties:
                        name:
                          description: The object's name, in the service's namespace.
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                          type: string
                        optional:
                          type: boolean
                          description: Whether pods may start without it.
                      required:
                      - name
                      type: object
                      description: A ConfigMap whose keys all become variables.
                    prefix:
                      type: string
                      description: A prefix for each variable's name.
                  type: object
                  x-kubernetes-validations:
                  - message: set exactly one of secretRef and configMapRef
                    rule: '[has(self.secretRef), has(self.configMapRef)].exists_one(given, given)'
                maxItems: 64
                type: array
              command:
                description: Overrides the image's command, run. Any other program gets a TCP readiness
                  probe.
                items:
                  type: string
                type: array
              args:
                description: The command's arguments, such as the runtime's flags.
                items:
                  type: string
                type: array
              port:
                default: 8501
                description: The container port. The Service port is always 8501.
                maximum: 65535
                minimum: 1
                type: integer
              resources:
                properties:
                  requests:
                    additionalProperties:
                      minimum: 0
                      pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                      x-kubernetes-int-or-string: true
                    type: object
                    description: Resource requests for each pod.
                  limits:
                    additionalProperties:
                      minimum: 0
                      pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                      x-kubernetes-int-or-string: true
                    type: object
                    description: Resource limits for each pod.
                type: object
                description: CPU and memory requests and limits. Defaults depend on the GPUs or model.
                  Request GPUs in spec.gpu.
              apiKeys:
                properties:
                  secretName:
                    description: A Secret with one API key per entry, named after its owner. Updates apply
                      without a restart. With pool, this must be the pool's Secret, and the entries are
                      SERVICE.OWNER.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                required:
                - secretName
                type: object
                description: API keys that authenticate requests.
              router:
                properties:
                  enabled:
                    default: true
                    description: If false, clients connect to model pods directly. Changing this may drop
                      connections.
                    type: boolean
                  replicas:
                    default: 2
                    description: Number of router pods.
                    maximum: 64
                    minimum: 1
                    type: integer
                  limits:
                    properties:
                      requestsPerMinute:
                        maximum: 2000000000
                        minimum: 1
                        type: integer
                        description: The request rate limit per API key.
                      tokensPerMinute:
                        maximum: 2000000000
                        minimum: 1
                        type: integer
                        description: The rate limit per API key on prompt plus completion tokens.
                      concurrentRequests:
                        maximum: 2000000000
                        minimum: 1
                        type: integer
                        description: Maximum in-flight requests per API key.
                      keys:
                        description: Overrides for single keys. A limit that an override omits keeps the
                          value above.
                        items:
                          properties:
                            requestsPerMinute:
                              maximum: 2000000000
                              minimum: 1
                              type: integer
                              description: The request rate limit per API key.
                            tokensPerMinute:
                              maximum: 2000000000
                              minimum: 1
                              type: integer
                              description: The rate limit per API key on prompt plus completion tokens.
                            concurrentRequests:
                              maximum: 2000000000
                              minimum: 1
                              type: integer
                              description: Maximum in-flight requests per API key.
                            name:
                              description: 'The key''s name: its entry in the Secret, without a pooled
                                service''s prefix.'
                              maxLength: 253
                              pattern: ^\.?[-A-Za-z0-9_][-A-Za-z0-9_.]*$
                              type: string
                          required:
                          - name
                          type: object
                          x-kubernetes-validations:
                          - message: set requestsPerMinute, tokensPerMinute or concurrentRequests
                            rule: has(self.requestsPerMinute) || has(self.tokensPerMinute) || has(self.concurrentRequests)
                        maxItems: 256
                        type: array
                        x-kubernetes-list-map-keys:
                        - name
                        x-kubernetes-list-type: map
                    type: object
                    description: Per-key rate limits. Excess requests get 429.
                  waitSeconds:
                    default: 300
                    description: Queue timeout while no replica is ready. Requests then get 503.
                    maximum: 3600
                    minimum: 0
                    type: integer
                  fallback:
                    properties:
                      service:
                        maxLength: 63
                        pattern: ^[a-z]([-a-z0-9]{0,61}[a-z0-9])?$
                        type: string
                        description: Another LLMService in this namespace. The client's API key is forwarded
                          if this service has keys.
                      hosted:
                        properties:
                          apiType:
                            default: openai
                            description: 'The provider''s API type, as in api_endpoints.json: openai,
                              anthropic, gemini and so on.'
                            maxLength: 63
                            pattern: ^[A-Za-z0-9][-A-Za-z0-9_.]*$
                            type: string
                          modelName:
                            description: The provider's name for the model.
                            maxLength: 256
                            pattern: ^[!-~]+$
                            type: string
                          apiBase:
                            maxLength: 1024
                            pattern: ^https?://([-A-Za-z0-9_.]+|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?(/[-A-Za-z0-9_.~%:@+=,/]*)?$
                            type: string
                            description: The base URL, such as https://api.example.com/v1. Defaults to
                              the provider's.
                          keySecretRef:
                            properties:
                              name:
                                description: The Secret's name, in the service's namespace.
                                maxLength: 253
                                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                                type: string
                              key:
                                default: key
                                description: The entry holding the provider's API key.
                                maxLength: 253
                                pattern: ^\.?[-A-Za-z0-9_][-A-Za-z0-9_.]*$
                                type: string
                            required:
                            - name
                            type: object
                            description: The provider's API key, or a Vertex AI service account's JSON.
                              Only routers mount it.
                          folderId:
                            maxLength: 63
                            pattern: ^[a-z0-9][a-z0-9.:_-]*$
                            type: string
                            description: The cloud folder, for yandexgpt.
                          projectId:
                            maxLength: 63
                            pattern: ^[a-z0-9][a-z0-9.:_-]*$
                            type: string
                            description: The Google Cloud project, for vertex and anthropic_message_vertex.
                          location:
                            maxLength: 63
                            pattern: ^[a-z0-9-]+$
                            type: string
                            description: Its region, such as us-central1.
                        required:
                        - modelName
                        type: object
                        x-kubernetes-validations:
                        - message: apiType yandexgpt needs folderId
                          rule: '!(self.apiType in [''yandexgpt'']) || has(self.folderId)'
                        - message: apiType vertex or anthropic_message_vertex needs projectId and location
                          rule: '!(self.apiType in [''vertex'', ''anthropic_message_vertex'']) || has(self.projectId)
                            && has(self.location)'
                        - message: set the provider's API key in keySecretRef, or apiBase for a keyless
                            server
                          rule: has(self.keySecretRef) || has(self.apiBase) || self.apiType in ['vertex',
                            'anthropic_message_vertex']
                        description: A hosted provider's model. Requires API keys or allowAnonymous.
                    type: object
                    x-kubernetes-validations:
                    - message: set exactly one of service and hosted
                      rule: '[has(self.service), has(self.hosted)].exists_one(given, given)'
                    description: The backend that serves requests, without queueing, while no replica
                      is ready.
                  shared:
                    default: false
                    description: Publishes the service on the shared gateway as NAMESPACE/NAME. Requires
                      API keys or allowAnonymous.
                    type: boolean
                type: object
                default: {}
                description: The proxy pods behind the Service, which load-balance, retry and queue requests.
              service:
                properties:
                  type:
                    default: ClusterIP
                    description: NodePort and LoadBalancer require API keys or allowAnonymous.
                    enum:
                    - ClusterIP
                    - NodePort
                    - LoadBalancer
                    type: string
                  annotations:
                    additionalProperties:
                      type: string
                    description: Service annotations, for example to request an internal load balancer.
                    maxProperties: 64
                    type: object
                    x-kubernetes-validations:
                    - message: each key must be a name of up to 63 letters, digits, '-', '_' and '.',
                        with an optional prefix such as example.com/
                      rule: self.all(key, size(key) <= 253 && key.matches('^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$'))
                type: object
                default: {}
                description: The Service that clients call.
              ingress:
                properties:
                  host:
                    description: The host name that clients use.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                    x-kubernetes-validations:
                    - message: must be a DNS name, not an IP address
                      rule: '!self.matches(''^[0-9.]+$'')'
                  path:
                    default: /
                    description: 'A path prefix, so services can share a host: with /qwen, clients call
                      /qwen/v1.'
                    maxLength: 256
                    pattern: ^(/[-A-Za-z0-9_]+)*/?$
                    type: string
                    x-kubernetes-validations:
                    - message: 'must not contain a v1 segment: clients append /v1 to the prefix'
                      rule: '!(self + ''/'').contains(''/v1/'')'
                  playground:
                    default: false
                    description: Also routes the playground, served at the path prefix.
                    type: boolean
                  className:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                    description: The IngressClass. Defaults to the cluster's.
                  tlsSecretName:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                    description: A Secret with the TLS certificate.
                  annotations:
                    additionalProperties:
                      type: string
                    description: Ingress annotations. They override the defaults, which configure ingress-nginx
                      for streaming.
                    maxProperties: 64
                    type: object
                    x-kubernetes-validations:
                    - message: each key must be a name of up to 63 letters, digits, '-', '_' and '.',
                        with an optional prefix such as example.com/
                      rule: self.all(key, size(key) <= 253 && key.matches('^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$'))
                required:
                - host
                type: object
                description: An Ingress for the API. Requires API keys or allowAnonymous.
              httpRoute:
                properties:
                  parentRefs:
                    description: The Gateways that the route attaches to. Their listeners terminate TLS.
                    items:
                      properties:
                        name:
                          description: The Gateway's name.
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                          type: string
                        namespace:
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                          type: string
                          description: The Gateway's namespace. Defaults to the service's.
                        sectionName:
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                          type: string
                          description: The name of one listener. Defaults to all that allow the route.
                        port:
                          maximum: 65535
                          minimum: 1
                          type: integer
                          description: Selects the listeners on this port.
                        group:
                          default: gateway.networking.k8s.io
                          description: The parent's API group.
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                          type: string
                        kind:
                          default: Gateway
                          description: The parent's kind, such as Gateway or ListenerSet.
                          maxLength: 63
                          pattern: ^[A-Za-z][A-Za-z0-9]*$
                          type: string
                      required:
                      - name
                      type: object
                    maxItems: 32
                    minItems: 1
                    type: array
                  hostnames:
                    description: The host names that clients use. Defaults to the listeners'.
                    items:
                      maxLength: 253
                      pattern: ^(\*\.)?[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                      type: string
                      x-kubernetes-validations:
                      - message: must be a DNS name, not an IP address
                        rule: '!self.matches(''^[0-9.]+$'')'
                    maxItems: 16
                    type: array
                  path:
                    default: /
                    description: 'A path prefix, so services can share a host: with /qwen, clients call
                      /qwen/v1.'
                    maxLength: 256
                    pattern: ^(/[-A-Za-z0-9_]+)*/?$
                    type: string
                    x-kubernetes-validations:
                    - message: 'must not contain a v1 segment: clients append /v1 to the prefix'
                      rule: '!(self + ''/'').contains(''/v1/'')'
                  playground:
                    default: false
                    description: Also routes the playground, served at the path prefix.
                    type: boolean
                  requestTimeout:
                    default: 0s
                    description: The Gateway's time limit for a whole response. 0s disables it, so that
                      no stream is cut. An empty string omits it, for a controller that rejects route
                      timeouts.
                    pattern: ^([0-9]{1,5}(h|m|s|ms)){0,4}$
                    type: string
                  annotations:
                    additionalProperties:
                      type: string
                    description: HTTPRoute annotations.
                    maxProperties: 64
                    type: object
                    x-kubernetes-validations:
                    - message: each key must be a name of up to 63 letters, digits, '-', '_' and '.',
                        with an optional prefix such as example.com/
                      rule: self.all(key, size(key) <= 253 && key.matches('^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$'))
                required:
                - parentRefs
                type: object
                description: A Gateway API HTTPRoute for the API. Requires API keys or allowAnonymous.
              allowAnonymous:
                default: false
                description: Allows a service without API keys to be exposed externally, be shared, or
                  use a hosted fallback.
                type: boolean
              rollout:
                properties:
                  strategy:
                    enum:
                    - Auto
                    - Surge
                    - InPlace
                    type: string
                    default: Auto
                    description: Surge starts a new pod before stopping an old one; InPlace stops the
                      old one first. Auto uses Surge while the cluster has capacity for the extra pod.
                  drainSeconds:
                    default: 120
                    description: The grace period for a terminating pod to finish in-flight requests.
                    maximum: 86400
                    minimum: 1
                    type: integer
                  canary:
                    properties:
                      steps:
                        description: The steps, in order. After the last one, the new version takes all
                          requests.
                        items:
                          properties:
                            weight:
                              description: The percentage of conversations that go to the new version.
                                At 0 it gets only requests that name it in the x-llmservice-version header.
                              maximum: 100
                              minimum: 0
                              type: integer
                            pauseSeconds:
                              maximum: 2592000
                              minimum: 0
                              type: integer
                              description: How long the step lasts once its replicas are ready. If unset,
                                it lasts until `llmservice promote`.
                          required:
                          - weight
                          type: object
                        maxItems: 20
                        minItems: 1
                        type: array
                      maxErrorIncreasePercent:
                        default: 1
                        description: The new version is rolled back if its error rate exceeds the old
                          one's by more than this many percentage points.
                        maximum: 100
                        minimum: 0
                        type: integer
                      maxLatencyIncreasePercent:
                        default: 50
                        description: The new version is rolled back if its latency exceeds the old one's
                          by more than this percentage.
                        maximum: 100000
                        minimum: 0
                        type: integer
                    required:
                    - steps
                    type: object
                    x-kubernetes-validations:
                    - message: a step's weight must not be lower than the previous step's
                      rule: self.steps.map(step, step.weight).isSorted()
                    description: Moves requests to a new version in steps, and rolls it back if it is
                      clearly worse.
                type: object
                default: {}
                description: Rolling update settings.
              preflight:
                default: true
                description: Whether to validate the model's files and size before any pod requests a
                  GPU.
                type: boolean
              restartedAt:
                maxLength: 64
                type: string
                description: Any new value reruns preflight and restarts the pods. `llmservice restart`
                  sets it to a timestamp.
              podTemplate:
                properties:
                  metadata:
                    properties:
                      labels:
                        additionalProperties:
                          pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$
                          type: string
                        description: Additional pod labels.
                        maxProperties: 64
                        type: object
                        x-kubernetes-validations:
                        - message: each key must be a name of up to 63 letters, digits, '-', '_' and '.',
                            with an optional prefix such as example.com/
                          rule: self.all(key, size(key) <= 253 && key.matches('^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$'))
                      annotations:
                        additionalProperties:
                          type: string
                        description: Additional pod annotations.
                        maxProperties: 64
                        type: object
                        x-kubernetes-validations:
                        - message: each key must be a name of up to 63 letters, digits, '-', '_' and '.',
                            with an optional prefix such as example.com/
                          rule: self.all(key, size(key) <= 253 && key.matches('^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$'))
                    type: object
                    default: {}
                    description: The pods' labels and annotations.
                  spec:
                    description: A partial pod spec. The model's container is named model.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                description: 'A strategic merge patch, applied last: tolerations, affinity, pull secrets,
                  sidecars.'
            required:
            - model
            type: object
            description: The model and its desired deployment.
            x-kubernetes-validations:
            - message: 'only a router can check apiKeys for a custom command; remove router.enabled: false'
              rule: '!has(self.apiKeys) || (self.router.enabled || (!has(self.command) || size(self.command)
                == 0 || self.command[0] == ''run'' || self.command[0].endsWith(''/run'')))'
            - message: 'limits, fallback and shared need a router; remove router.enabled: false'
              rule: self.router.enabled || !(has(self.router.limits) || has(self.router.fallback) || self.router.shared)
            - message: 'autoscaling needs the load that routers report; remove router.enabled: false'
              rule: '!has(self.autoscaling) || self.router.enabled'
            - message: 'an ingress, an httpRoute, a NodePort or a LoadBalancer requires API keys; set
                apiKeys or an OPENAI_API_KEYS entry of env, or set allowAnonymous: true'
              rule: '!(self.service.type != ''ClusterIP'' || has(self.ingress) || has(self.httpRoute))
                || self.allowAnonymous || (self.router.enabled || (!has(self.command) || size(self.command)
                == 0 || self.command[0] == ''run'' || self.command[0].endsWith(''/run''))) && (has(self.apiKeys)
                || has(self.env) && self.env.exists(v, v.name == ''OPENAI_API_KEYS'' && (has(v.valueFrom)
                || has(v.value) && v.value != '''')))'
            - message: 'the shared gateway or a hosted fallback requires API keys; set apiKeys or an OPENAI_API_KEYS
                entry of env, or set allowAnonymous: true'
              rule: '!(self.router.shared || has(self.router.fallback) && has(self.router.fallback.hosted))
                || self.allowAnonymous || (self.router.enabled || (!has(self.command) || size(self.command)
                == 0 || self.command[0] == ''run'' || self.command[0].endsWith(''/run''))) && (has(self.apiKeys)
                || has(self.env) && self.env.exists(v, v.name == ''OPENAI_API_KEYS'' && (has(v.valueFrom)
                || has(v.value) && v.value != '''')))'
            - message: without a router, a custom command can be exposed only by an ingress or an httpRoute
                with no path prefix, which keeps its /metrics private
              rule: (self.router.enabled || (!has(self.command) || size(self.command) == 0 || self.command[0]
                == 'run' || self.command[0].endsWith('/run'))) || self.service.type == 'ClusterIP' &&
                (!has(self.ingress) || self.ingress.path in ['', '/']) && (!has(self.httpRoute) || self.httpRoute.path
                in ['', '/'])
            - message: with nodes above 1, pods are replaced in place; remove rollout.strategy
              rule: self.nodes == 1 || self.rollout.strategy != 'Surge'
            - message: with nodes above 1, each replica is a StatefulSet; use at most 256
              rule: 'self.nodes == 1 || (has(self.autoscaling) ? self.autoscaling.maxReplicas : self.replicas)
                <= 256'
            - message: 'rollout.canary needs routers to split the requests; remove router.enabled: false'
              rule: '!has(self.rollout.canary) || self.router.enabled'
            - message: rollout.canary does not support nodes above 1; remove one of them
              rule: '!has(self.rollout.canary) || self.nodes == 1'
            - message: rollout.canary runs two versions at once, so strategy InPlace needs 2 replicas
                or more; raise replicas or autoscaling.maxReplicas, or remove rollout.strategy
              rule: '!has(self.rollout.canary) || self.rollout.strategy != ''InPlace'' || (has(self.autoscaling)
                ? self.autoscaling.maxReplicas : self.replicas) != 1'
            - message: in model, set exactly one of cfs, goosefs, pvc, hostPath, huggingface, s3, modelscope
                and oci, or set pool
              rule: has(self.pool) || has(self.model.cfs) || has(self.model.goosefs) || has(self.model.pvc)
                || has(self.model.hostPath) || has(self.model.huggingface) || has(self.model.s3) || has(self.model.modelscope)
                || has(self.model.oci)
            - message: pool cannot be added, changed or removed; create another service
              rule: 'has(self.pool) ? has(oldSelf.pool) && self.pool == oldSelf.pool : !has(oldSelf.pool)'
            - message: model.cfs cannot be set with pool; model.path is within the pool's storage
              rule: '!has(self.pool) || !has(self.model.cfs)'
            - message: model.goosefs cannot be set with pool; model.path is within the pool's storage
              rule: '!has(self.pool) || !has(self.model.goosefs)'
            - message: model.pvc cannot be set with pool; model.path is within the pool's storage
              rule: '!has(self.pool) || !has(self.model.pvc)'
            - message: model.hostPath cannot be set with pool; model.path is within the pool's storage
              rule: '!has(self.pool) || !has(self.model.hostPath)'
            - message: model.huggingface cannot be set with pool; model.path is within the pool's storage
              rule: '!has(self.pool) || !has(self.model.huggingface)'
            - message: model.s3 cannot be set with pool; model.path is within the pool's storage
              rule: '!has(self.pool) || !has(self.model.s3)'
            - message: model.modelscope cannot be set with pool; model.path is within the pool's storage
              rule: '!has(self.pool) || !has(self.model.modelscope)'
            - message: model.oci cannot be set with pool; model.path is within the pool's storage
              rule: '!has(self.pool) || !has(self.model.oci)'
            - message: image cannot be set with pool; set it on the LLMPool
              rule: '!has(self.pool) || self.image == ''angel-vllm'''
            - message: gpu cannot be set with pool; set it on the LLMPool
              rule: '!has(self.pool) || !has(self.gpu)'
            - message: replicas cannot be set with pool; set it on the LLMPool
              rule: '!has(self.pool) || self.replicas == 1'
            - message: autoscaling cannot be set with pool; set it on the LLMPool
              rule: '!has(self.pool) || !has(self.autoscaling)'
            - message: resources cannot be set with pool; set it on the LLMPool
              rule: '!has(self.pool) || !has(self.resources)'
            - message: podTemplate cannot be set with pool; set it on the LLMPool
              rule: '!has(self.pool) || !has(self.podTemplate)'
            - message: router.replicas cannot be set with pool; set it on the LLMPool
              rule: '!has(self.pool) || self.router.replicas == 2'
            - message: router.waitSeconds cannot be set with pool; set it on the LLMPool
              rule: '!has(self.pool) || self.router.waitSeconds == 300'
            - message: rollout.strategy cannot be set with pool; set it on the LLMPool
              rule: '!has(self.pool) || self.rollout.strategy == ''Auto'''
            - message: rollout.drainSeconds cannot be set with pool; set it on the LLMPool
              rule: '!has(self.pool) || self.rollout.drainSeconds == 120'
            - message: envFrom cannot be set with pool; set it on the LLMPool
              rule: '!has(self.pool) || !has(self.envFrom) || size(self.envFrom) == 0'
            - message: args cannot be set with pool; use each flag's variable in env
              rule: '!has(self.pool) || !has(self.args) || size(self.args) == 0'
            - message: nodes cannot be set with pool; remove it, or give the service its own pods
              rule: '!has(self.pool) || self.nodes == 1'
            - message: port cannot be set with pool; remove it, or give the service its own pods
              rule: '!has(self.pool) || self.port == 8501'
            - message: router.enabled cannot be set with pool; remove it, or give the service its own
                pods
              rule: '!has(self.pool) || self.router.enabled == true'
            - message: router.fallback cannot be set with pool; remove it, or give the service its own
                pods
              rule: '!has(self.pool) || !has(self.router.fallback)'
            - message: command cannot be set with pool; remove it, or give the service its own pods
              rule: '!has(self.pool) || !has(self.command) || size(self.command) == 0'
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - message: 'the name becomes a Service''s name: use up to 63 lower-case letters, digits and ''-'',
            starting with a letter'
          rule: self.metadata.name.matches('^[a-z]([-a-z0-9]{0,61}[a-z0-9])?$')
        - message: a service cannot be its own fallback; change spec.router.fallback.service
          rule: '!has(self.spec.router.fallback) || !has(self.spec.router.fallback.service) || self.spec.router.fallback.service
            != self.metadata.name'
