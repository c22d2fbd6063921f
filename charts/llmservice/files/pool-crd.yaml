# Generated from llm_operator.api by `make crds`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: llmpools.llmservice.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: llmservice.dev
  scope: Namespaced
  names:
    kind: LLMPool
    plural: llmpools
    singular: llmpool
    shortNames:
    - llmp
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
    - name: GPUs
      type: string
      jsonPath: .status.gpus
    - name: Ready
      type: integer
      jsonPath: .status.readyReplicas
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Services
      type: integer
      jsonPath: .status.services
    - name: Loaded
      type: string
      jsonPath: .status.loaded
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    - name: Image
      type: string
      jsonPath: .status.image
      priority: 1
    schema:
      openAPIV3Schema:
        description: Pods that serve the models of several LLMServices, loading each on demand.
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
                description: Ready, Available and Progressing, as for an LLMService. They describe the
                  pods and routers, not any one model.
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
              services:
                type: integer
                description: Number of LLMServices that name this pool.
              loaded:
                type: string
                description: The loaded models, each with its number of pods if above one.
              pods:
                description: The models that each ready pod holds, as the routers last reported.
                items:
                  properties:
                    name:
                      description: The pod's name.
                      type: string
                    loaded:
                      description: The services whose model is on the pod's device.
                      items:
                        type: string
                      type: array
                    cached:
                      description: The services whose model is in the pod's host memory.
                      items:
                        type: string
                      type: array
                  required:
                  - name
                  type: object
                type: array
            type: object
            default:
              observedGeneration: -1
            description: The last observed state.
          spec:
            properties:
              storage:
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
                type: object
                description: The storage that holds every model. A pooled service's model.path is relative
                  to it.
                x-kubernetes-validations:
                - message: set exactly one of cfs, goosefs, pvc and hostPath
                  rule: '[has(self.cfs), has(self.goosefs), has(self.pvc), has(self.hostPath)].exists_one(given,
                    given)'
              image:
                default: angel-vllm
                description: angel-vllm, an alias for the installation's GPU or CPU image, or a full image
                  reference.
                maxLength: 512
                pattern: ^[!-~]+$
                type: string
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
                    description: GPUs per pod. Defaults to the fewest that the settings allow, usually
                      1.
                type: object
                description: The GPUs of each pod. If unset, the models run on the CPU.
              replicas:
                default: 1
                description: Number of pods. Ignored while autoscaling is set.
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
                description: Scales replicas with the total load of the pool's services, optionally to
                  zero.
              env:
                description: Environment variables, as in a container, including runtime settings for
                  all models.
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
                maxItems: 200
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
                description: CPU and memory requests and limits. Models in host memory count against the
                  limit.
              apiKeys:
                properties:
                  secretName:
                    description: A Secret with one API key per entry, named SERVICE.OWNER. It need not
                      exist yet. Updates apply without a restart.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                required:
                - secretName
                type: object
                description: The Secret that holds the services' API keys. Defaults to the pool's name
                  plus -keys.
              router:
                properties:
                  replicas:
                    default: 2
                    description: Number of router pods.
                    maximum: 64
                    minimum: 1
                    type: integer
                  waitSeconds:
                    default: 300
                    description: Queue timeout while no replica is ready. Requests then get 503.
                    maximum: 3600
                    minimum: 0
                    type: integer
                type: object
                default: {}
                description: The proxy pods behind every pooled service's address.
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
                    description: Rejected. Set it on each LLMService.
                    type: object
                type: object
                default: {}
                description: Rolling update settings.
                x-kubernetes-validations:
                - message: a pool's pods have no canary; set rollout.canary on each LLMService
                  rule: '!has(self.canary)'
              restartedAt:
                maxLength: 64
                type: string
                description: Any new value restarts the pods. `llmservice restart pool/NAME` sets it to
                  a timestamp.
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
            - storage
            type: object
            description: The storage and the pods.
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - message: use a name of up to 63 lower-case letters, digits and '-', starting with a letter
          rule: self.metadata.name.matches('^[a-z]([-a-z0-9]{0,61}[a-z0-9])?$')
