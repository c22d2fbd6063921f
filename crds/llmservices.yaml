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
    schema:
      openAPIV3Schema:
        description: A model folder served as an OpenAI-compatible endpoint.
        properties:
          metadata:
            type: object
          status:
            properties:
              observedGeneration:
                type: integer
                description: The generation of the spec that this describes.
              restartedAt:
                type: string
                description: The latest request of `llmservice restart` that this describes.
              phase:
                enum:
                - Pending
                - Starting
                - Ready
                - Idle
                - Failed
                - Stopped
                type: string
                description: The Ready condition in one word.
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
                description: The model that the spec names, where that differs.
              gpus:
                type: string
                description: The GPUs of each of those pods, or CPU.
              image:
                type: string
                description: The image of those pods.
              newerImage:
                type: string
                description: The installation's image, where it differs. `llmservice restart --upgrade`
                  takes it.
              replicas:
                type: integer
                description: Replicas that exist, of any version.
              desiredReplicas:
                type: integer
                description: Replicas that should exist.
              readyReplicas:
                type: integer
                description: Replicas that take requests, of any version.
              selector:
                type: string
                description: The label selector of the model's pods.
              preflight:
                properties:
                  subject:
                    description: A digest of the fields that were checked.
                    type: string
                  fits:
                    description: The status of the ModelFits condition.
                    enum:
                    - 'True'
                    - 'False'
                    - Unknown
                    type: string
                  reason:
                    description: The outcome, as one word for programs.
                    type: string
                  message:
                    description: The outcome, and what to do about it, for people.
                    type: string
                  since:
                    description: When the check began, or first came to this outcome.
                    format: date-time
                    type: string
                  architecture:
                    type: string
                    description: The model's class, from its config.json.
                  parameters:
                    type: string
                    description: The number of weights, such as 13.9B.
                  context:
                    type: integer
                    description: The longest sequence that will fit, in tokens. It is an estimate.
                  commit:
                    type: string
                    description: The commit that the hub revision resolved to. Every pod of the version
                      downloads it.
                  fingerprint:
                    type: string
                    description: A digest of the model files on the volume. A pod that finds other files
                      exits.
                  recheckWhenScheduled:
                    type: boolean
                    description: Set if the Job could not be scheduled, which left the model files unpinned.
                      Once a pod of the version is scheduled, preflight runs once more, unless the version
                      has been ready.
                  shape:
                    description: What was chosen for the pods.
                    properties:
                      gpuCount:
                        type: integer
                        description: GPUs for each pod, where spec.gpu.count is not set.
                      memoryMib:
                        type: integer
                        description: The memory that a pod with no GPU needs, in MiB.
                      kvOffloadMib:
                        type: integer
                        description: The host memory that KV_OFFLOAD_GIB takes in each pod, in MiB.
                      env:
                        additionalProperties:
                          type: string
                        description: Settings of the runtime that the spec does not make.
                        type: object
                    type: object
                    default: {}
                  sizedFor:
                    type: string
                    description: A digest of the model and its hardware. While it stands, an unchecked
                      version keeps the shape.
                required:
                - subject
                - fits
                - reason
                - message
                - since
                type: object
                description: What the check of the model found.
              rollout:
                properties:
                  version:
                    description: 'The newest version that pods were made for: a digest of the fields that
                      shape them.'
                    type: string
                  strategy:
                    description: The strategy that the spec asked for.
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
                    description: The most replicas of the version that were ready at once, while it was
                      rolled out.
                    type: integer
                  placed:
                    default: 0
                    description: The most replicas that had nodes at once, while pods of another version
                      were left.
                    type: integer
                  shortOfRoom:
                    default: false
                    description: Whether the count is held to those until the version has taken over,
                      since no more fit.
                    type: boolean
                  since:
                    format: date-time
                    type: string
                    description: When the rollout last made progress. Its deadline counts from here.
                  rolledBack:
                    properties:
                      reason:
                        description: The cause, as one word for programs.
                        type: string
                      message:
                        description: The cause, and what to do about it, for people.
                        type: string
                      time:
                        description: When it was first seen.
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
                    description: Why the version was given up, if it was.
                  needsTrial:
                    default: false
                    description: Whether the version has yet to be tried. If autoscaling is at zero, one
                      replica starts.
                    type: boolean
                  trialDeferred:
                    properties:
                      reason:
                        description: The cause, as one word for programs.
                        type: string
                      message:
                        description: The cause, and what to do about it, for people.
                        type: string
                      time:
                        description: When it was first seen.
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
                required:
                - version
                - strategy
                type: object
                description: Which version the pods run, and how they came to it.
              fileChange:
                properties:
                  specDigest:
                    description: A digest of the spec under which the files changed.
                    type: string
                  fingerprint:
                    type: string
                    description: The fingerprint that a pod found in place of its version's. Not set if
                      the new version only repeats a preflight whose Job could not be scheduled.
                  count:
                    description: How many changes have been detected. Each one starts a new version.
                    type: integer
                  previousCheck:
                    format: date-time
                    type: string
                    description: When preflight checked the files that were replaced.
                required:
                - specDigest
                - count
                type: object
                description: The last change to the model files that a pod detected, or the repetition
                  of a preflight whose Job could not be scheduled.
              autoscaling:
                properties:
                  replicas:
                    description: The count that autoscaling has chosen.
                    type: integer
                  lull:
                    properties:
                      since:
                        description: When it began.
                        format: date-time
                        type: string
                      replicas:
                        description: The most replicas that the load has called for since. The count falls
                          to this.
                        type: integer
                    required:
                    - since
                    - replicas
                    type: object
                    description: The spell in which fewer replicas would have been enough.
                  idleSince:
                    format: date-time
                    type: string
                    description: Since when a replica has served and the routers have reported no open
                      request.
                required:
                - replicas
                type: object
                description: What autoscaling has chosen, and the clocks that it keeps.
              lastFailure:
                properties:
                  reason:
                    description: The cause, as one word for programs.
                    type: string
                  message:
                    description: The cause, and what to do about it, for people.
                    type: string
                  time:
                    description: When it was first seen.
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
                description: The last thing that went wrong. It stays after its pod is gone, and after
                  recovery.
              conditions:
                description: 'Ready: the current spec is serving, or is scaled to zero and will wake.
                  Available: some replica answers, or will wake to. Progressing: pods are on their way,
                  and nothing is known to be wrong. ModelFits: the outcome of preflight.'
                items:
                  properties:
                    type:
                      description: Ready, Available, Progressing or ModelFits.
                      type: string
                    status:
                      description: Whether the condition holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: The cause, as one word for programs.
                      type: string
                    message:
                      description: The cause, and what to do about it, for people.
                      type: string
                    observedGeneration:
                      description: The generation of the spec that this describes.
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
            description: What the operator last observed.
          spec:
            properties:
              image:
                default: angel-vllm
                description: angel-vllm or angel-deepspeed, which stand for the installation's GPU or
                  CPU image, or a full reference.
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
                        description: The folder of the file system to mount.
                        maxLength: 1024
                        pattern: ^/[-A-Za-z0-9_./]*$
                        type: string
                        x-kubernetes-validations:
                        - message: must not contain '..'; name the folder directly
                          rule: '!(''/'' + self + ''/'').contains(''/../'')'
                      fsid:
                        pattern: ^[A-Za-z0-9]{1,64}$
                        type: string
                        description: The FSID in the console's mount command, not the cfs-... ID. Turbo
                          needs it, and so does NFS version 3 on CFS.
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
                        description: The folder of the bucket or cluster to mount.
                        maxLength: 1024
                        pattern: ^/[-A-Za-z0-9_./]*$
                        type: string
                        x-kubernetes-validations:
                        - message: must not contain '..'; name the folder directly
                          rule: '!(''/'' + self + ''/'').contains(''/../'')'
                    type: object
                    x-kubernetes-validations:
                    - message: set exactly one of bucket and masters
                      rule: '[has(self.bucket), has(self.masters)].exists_one(given, given)'
                    - message: bucket, url and secretName go together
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
                        description: A folder that exists on every node that may run the service.
                        maxLength: 1024
                        pattern: ^[^\x00-\x1f]*$
                        type: string
                        x-kubernetes-validations:
                        - message: must not contain '..'; name the folder directly
                          rule: '!(''/'' + self + ''/'').contains(''/../'')'
                        - message: must start with '/'
                          rule: self.startsWith('/')
                    required:
                    - path
                    type: object
                    description: A folder on the node. The baseline and restricted Pod Security levels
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
                        description: A branch, a tag or a commit. The default is main. Only a commit gives
                          every pod the same files.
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
                    description: A repository on the Hugging Face hub, which each new pod downloads.
                  path:
                    default: /
                    description: The model's folder within the source. Pods see it, read-only, at /data/model.
                    maxLength: 1024
                    pattern: ^[^\x00-\x1f]*$
                    type: string
                    x-kubernetes-validations:
                    - message: must not contain '..'; name the folder directly
                      rule: '!(''/'' + self + ''/'').contains(''/../'')'
                  basePath:
                    maxLength: 1024
                    pattern: ^[^\x00-\x1f]*$
                    type: string
                    x-kubernetes-validations:
                    - message: must not contain '..'; name the folder directly
                      rule: '!(''/'' + self + ''/'').contains(''/../'')'
                    description: The base model's folder within the source, when path is a PEFT adapter.
                  adapters:
                    description: LoRA adapters to serve beside the model.
                    items:
                      properties:
                        name:
                          description: What a request gives as its model to use this adapter.
                          pattern: ^[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$
                          type: string
                          x-kubernetes-validations:
                          - message: '''model'' always means the served model; give the adapter another
                              name'
                            rule: self != 'model'
                        path:
                          description: The adapter's folder within the source.
                          maxLength: 1024
                          pattern: ^[^\x00-\x1f]*$
                          type: string
                          x-kubernetes-validations:
                          - message: must not contain '..'; name the folder directly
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
                description: 'Where the model''s files are: one source, and a folder within it.'
                x-kubernetes-validations:
                - message: set exactly one of cfs, goosefs, pvc, hostPath and huggingface
                  rule: '[has(self.cfs), has(self.goosefs), has(self.pvc), has(self.hostPath), has(self.huggingface)].exists_one(given,
                    given)'
              gpu:
                properties:
                  type:
                    pattern: ^[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$
                    type: string
                    description: A card such as A10, A100-80GB or H100, in any usual spelling, or else
                      the exact value of the nodes' GPU product label. Without it, any card will do.
                  count:
                    maximum: 64
                    minimum: 1
                    type: integer
                    description: GPUs for each pod. Without it, as many as preflight finds the model to
                      need.
                type: object
                description: The GPUs of each pod. Without it, the model runs on the CPU.
              replicas:
                default: 1
                description: How many copies of the model serve. It is ignored while autoscaling is set.
                maximum: 10000
                minimum: 0
                type: integer
              autoscaling:
                properties:
                  minReplicas:
                    default: 1
                    description: The fewest replicas. With 0, an idle service stops, and a request wakes
                      it.
                    maximum: 10000
                    minimum: 0
                    type: integer
                  maxReplicas:
                    description: The most replicas.
                    maximum: 10000
                    minimum: 1
                    type: integer
                  targetConcurrency:
                    default: 16
                    description: Running and waiting requests for each replica. More than that adds replicas.
                    maximum: 100000
                    minimum: 1
                    type: integer
                  idleSeconds:
                    default: 600
                    description: 'With minReplicas: 0, how long the last replica stays after the last
                      request.'
                    maximum: 604800
                    minimum: 1
                    type: integer
                required:
                - maxReplicas
                type: object
                x-kubernetes-validations:
                - message: minReplicas must not be above maxReplicas
                  rule: self.minReplicas <= self.maxReplicas
                description: Lets the number of replicas follow the load, down to none.
              nodes:
                default: 1
                description: Pods for each replica. Above 1, vLLM spreads one model across machines.
                maximum: 64
                minimum: 1
                type: integer
              env:
                description: Variables, as in a container. The runtime's settings go here.
                items:
                  properties:
                    name:
                      description: The variable's name.
                      maxLength: 253
                      pattern: ^[ -<>-~]+$
                      type: string
                    value:
                      type: string
                      description: Its value. Numbers need quotes.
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
                              description: The unit to count in. The default is 1.
                          required:
                          - resource
                          type: object
                          description: A request or limit of the container.
                      type: object
                      x-kubernetes-validations:
                      - message: set exactly one of secretKeyRef, configMapKeyRef, fieldRef and resourceFieldRef
                        rule: '[has(self.secretKeyRef), has(self.configMapKeyRef), has(self.fieldRef),
                          has(self.resourceFieldRef)].exists_one(given, given)'
                      description: Where to take the value from instead.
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
                description: Secrets and ConfigMaps to take variables from, as in a container.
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
                      description: Text to put before each variable's name.
                  type: object
                  x-kubernetes-validations:
                  - message: set exactly one of secretRef and configMapRef
                    rule: '[has(self.secretRef), has(self.configMapRef)].exists_one(given, given)'
                maxItems: 64
                type: array
              command:
                description: Replaces the image's command, run. Any other program counts as ready once
                  its port is open.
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
                description: The port that the container listens on. The Service's is always 8501.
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
                    description: What the scheduler reserves for each pod.
                  limits:
                    additionalProperties:
                      minimum: 0
                      pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                      x-kubernetes-int-or-string: true
                    type: object
                    description: The most that each pod may use.
                type: object
                description: CPU and memory, as in a container. Without them, they follow the GPUs or
                  the model. GPUs go in the gpu field.
              apiKeys:
                properties:
                  secretName:
                    description: A Secret in which each entry is a key, named for its owner. Changes to
                      it take effect with no restart.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                required:
                - secretName
                type: object
                description: Keys that every request must bear.
              router:
                properties:
                  enabled:
                    default: true
                    description: Without routers, clients reach the model's pods directly. Changing this
                      may drop connections.
                    type: boolean
                  replicas:
                    default: 2
                    description: How many routers run.
                    maximum: 64
                    minimum: 1
                    type: integer
                  limits:
                    properties:
                      requestsPerMinute:
                        maximum: 2000000000
                        minimum: 1
                        type: integer
                        description: Requests that each key may make in a minute.
                      tokensPerMinute:
                        maximum: 2000000000
                        minimum: 1
                        type: integer
                        description: Tokens of prompts and replies that each key may use in a minute.
                      concurrentRequests:
                        maximum: 2000000000
                        minimum: 1
                        type: integer
                        description: Requests that each key may have open at once.
                    type: object
                    description: What each key may use. Beyond it, requests get 429.
                  waitSeconds:
                    default: 300
                    description: How long a request waits while no replica is ready, before it gets 503.
                    maximum: 3600
                    minimum: 0
                    type: integer
                  fallback:
                    properties:
                      service:
                        maxLength: 63
                        pattern: ^[a-z]([-a-z0-9]{0,61}[a-z0-9])?$
                        type: string
                        description: Another LLMService of this namespace. It gets the caller's key if
                          this service has keys.
                      hosted:
                        properties:
                          apiType:
                            default: openai
                            description: 'The provider''s kind of API, as in api_endpoints.json: openai,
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
                            description: The provider's address, such as https://api.example.com/v1. Without
                              it, the standard one.
                          keySecretRef:
                            properties:
                              name:
                                description: The Secret's name, in the service's namespace.
                                maxLength: 253
                                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                                type: string
                              key:
                                default: key
                                description: The entry that holds the provider's key.
                                maxLength: 253
                                pattern: ^\.?[-A-Za-z0-9_][-A-Za-z0-9_.]*$
                                type: string
                            required:
                            - name
                            type: object
                            description: The provider's key, or for Vertex AI a service account's JSON.
                              Only the routers mount it.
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
                        - message: name the provider's key in keySecretRef, or a server that needs none
                            in apiBase
                          rule: has(self.keySecretRef) || has(self.apiBase) || self.apiType in ['vertex',
                            'anthropic_message_vertex']
                        description: A provider's model. The service needs keys or allowAnonymous.
                    type: object
                    x-kubernetes-validations:
                    - message: set exactly one of service and hosted
                      rule: '[has(self.service), has(self.hosted)].exists_one(given, given)'
                    description: What answers while no replica is ready, so that requests need not wait.
                  shared:
                    default: false
                    description: Offers the service on the shared gateway, as NAMESPACE/NAME. It needs
                      keys or allowAnonymous.
                    type: boolean
                type: object
                default: {}
                description: The small pods behind the service's address, which balance, retry and hold
                  requests.
              service:
                properties:
                  type:
                    default: ClusterIP
                    description: Any but ClusterIP needs keys or allowAnonymous.
                    enum:
                    - ClusterIP
                    - NodePort
                    - LoadBalancer
                    type: string
                  annotations:
                    additionalProperties:
                      type: string
                    description: For the Service, such as the one that makes a cloud's load balancer private.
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
                    - message: must be a DNS name, not an address
                      rule: '!self.matches(''^[0-9.]+$'')'
                  path:
                    default: /
                    description: 'A prefix, so that services can share a host: with /qwen, clients call
                      /qwen/v1.'
                    maxLength: 256
                    pattern: ^(/[-A-Za-z0-9_]+)*/?$
                    type: string
                    x-kubernetes-validations:
                    - message: 'leave v1 out: clients add it after the prefix'
                      rule: '!(self + ''/'').contains(''/v1/'')'
                  playground:
                    default: false
                    description: Also routes the playground, which takes the page at the prefix itself.
                    type: boolean
                  className:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                    description: The IngressClass. Without it, the cluster's default.
                  tlsSecretName:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                    description: A Secret with the host's certificate.
                  annotations:
                    additionalProperties:
                      type: string
                    description: For the Ingress. They override the defaults, which suit long streams
                      on ingress-nginx.
                    maxProperties: 64
                    type: object
                    x-kubernetes-validations:
                    - message: each key must be a name of up to 63 letters, digits, '-', '_' and '.',
                        with an optional prefix such as example.com/
                      rule: self.all(key, size(key) <= 253 && key.matches('^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$'))
                required:
                - host
                type: object
                description: An Ingress for the API. It needs keys or allowAnonymous.
              allowAnonymous:
                default: false
                description: Lets a service with no keys be exposed outside the cluster, be shared, or
                  fall back on a hosted model.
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
                    description: Surge starts a new pod before it stops an old one, and InPlace stops
                      the old one first. Auto is Surge while there is room for the extra pod.
                  drainSeconds:
                    default: 120
                    description: How long a pod that is being stopped may take to finish its requests.
                    maximum: 86400
                    minimum: 1
                    type: integer
                type: object
                default: {}
                description: How pods are replaced.
              preflight:
                default: true
                description: Whether to check the model's files and size before any pod claims a GPU.
                type: boolean
              restartedAt:
                maxLength: 64
                type: string
                description: Any new value checks the model again and replaces the pods. `llmservice restart`
                  sets it to the time.
              podTemplate:
                properties:
                  metadata:
                    properties:
                      labels:
                        additionalProperties:
                          pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$
                          type: string
                        description: More labels for the pods.
                        maxProperties: 64
                        type: object
                        x-kubernetes-validations:
                        - message: each key must be a name of up to 63 letters, digits, '-', '_' and '.',
                            with an optional prefix such as example.com/
                          rule: self.all(key, size(key) <= 253 && key.matches('^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$'))
                      annotations:
                        additionalProperties:
                          type: string
                        description: More annotations for the pods.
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
                    description: Any part of a pod's spec. The model's container is named model.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                description: 'Merged over the generated pod, last: tolerations, affinity, pull secrets,
                  sidecars.'
            required:
            - model
            type: object
            description: The model, and what to run it on.
            x-kubernetes-validations:
            - message: 'only a router can check apiKeys for a custom command; remove router.enabled: false'
              rule: '!has(self.apiKeys) || (self.router.enabled || (!has(self.command) || size(self.command)
                == 0 || self.command[0] == ''run'' || self.command[0].endsWith(''/run'')))'
            - message: 'limits, fallback and shared need a router; remove router.enabled: false'
              rule: self.router.enabled || !(has(self.router.limits) || has(self.router.fallback) || self.router.shared)
            - message: 'autoscaling follows the load that routers report; remove router.enabled: false'
              rule: '!has(self.autoscaling) || self.router.enabled'
            - message: 'an ingress, a NodePort or a LoadBalancer would let anyone in; give the service
                keys, in apiKeys or an OPENAI_API_KEYS entry of env, or set allowAnonymous: true'
              rule: '!(self.service.type != ''ClusterIP'' || has(self.ingress)) || self.allowAnonymous
                || (self.router.enabled || (!has(self.command) || size(self.command) == 0 || self.command[0]
                == ''run'' || self.command[0].endsWith(''/run''))) && (has(self.apiKeys) || has(self.env)
                && self.env.exists(v, v.name == ''OPENAI_API_KEYS'' && (has(v.valueFrom) || has(v.value)
                && v.value != '''')))'
            - message: 'the shared gateway or a hosted fallback would be open to anyone; give the service
                keys, in apiKeys or an OPENAI_API_KEYS entry of env, or set allowAnonymous: true'
              rule: '!(self.router.shared || has(self.router.fallback) && has(self.router.fallback.hosted))
                || self.allowAnonymous || (self.router.enabled || (!has(self.command) || size(self.command)
                == 0 || self.command[0] == ''run'' || self.command[0].endsWith(''/run''))) && (has(self.apiKeys)
                || has(self.env) && self.env.exists(v, v.name == ''OPENAI_API_KEYS'' && (has(v.valueFrom)
                || has(v.value) && v.value != '''')))'
            - message: without a router, a custom command can be exposed only by an ingress with no path
                prefix, which keeps its /metrics private
              rule: (self.router.enabled || (!has(self.command) || size(self.command) == 0 || self.command[0]
                == 'run' || self.command[0].endsWith('/run'))) || self.service.type == 'ClusterIP' &&
                (!has(self.ingress) || self.ingress.path in ['', '/'])
            - message: with nodes above 1, pods are replaced in place; remove rollout.strategy
              rule: self.nodes == 1 || self.rollout.strategy != 'Surge'
            - message: with nodes above 1, each replica is a StatefulSet; use at most 256
              rule: 'self.nodes == 1 || (has(self.autoscaling) ? self.autoscaling.maxReplicas : self.replicas)
                <= 256'
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - message: 'the name becomes a Service''s: use up to 63 lower-case letters, digits and ''-'',
            starting with a letter'
          rule: self.metadata.name.matches('^[a-z]([-a-z0-9]{0,61}[a-z0-9])?$')
        - message: a service cannot stand in for itself; name another in spec.router.fallback.service
          rule: '!has(self.spec.router.fallback) || !has(self.spec.router.fallback.service) || self.spec.router.fallback.service
            != self.metadata.name'
