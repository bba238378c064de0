# Generated from operator/pd_operator/api by `python -m pd_operator.api.generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: pdclusters.pdcluster.dev
spec:
  group: pdcluster.dev
  scope: Namespaced
  names:
    kind: PDCluster
    singular: pdcluster
    plural: pdclusters
    shortNames:
    - pdc
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Model
      type: string
      jsonPath: .spec.model.name
    - name: Prefill
      type: integer
      jsonPath: .status.prefill.readyReplicas
    - name: Decode
      type: integer
      jsonPath: .status.decode.readyReplicas
    - name: Available
      type: string
      jsonPath: .status.conditions[?(@.type=="Available")].status
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Transport
      type: string
      jsonPath: .status.kvTransport
      priority: 1
    - name: Endpoint
      type: string
      jsonPath: .status.endpoint
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: A language model, served from a prefill pool and a decode pool.
        type: object
        required:
        - spec
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
            properties:
              name:
                type: string
                pattern: ^[a-z]([-a-z0-9]*[a-z0-9])?$
                maxLength: 36
          spec:
            type: object
            properties:
              model:
                description: What to serve.
                type: object
                properties:
                  name:
                    description: A Hugging Face id, or the path of a folder.
                    type: string
                    maxLength: 1024
                    pattern: ^[^,]+$
                  revision:
                    description: A branch, tag or commit. Workers are pinned to the commit that the first one loaded.
                    type: string
                    maxLength: 1024
                    pattern: ^[^ \t\r\n]+$
                  servedNames:
                    description: The API's model names. If empty, `model.name` and the cluster's name.
                    type: array
                    items:
                      type: string
                      maxLength: 1024
                      pattern: ^[^,]+$
                    maxItems: 64
                  dtype:
                    description: The type of the weights and the KV cache.
                    enum:
                    - auto
                    - bfloat16
                    - float16
                    - float32
                    type: string
                    default: auto
                  maxContextTokens:
                    description: The longest prompt plus completion. If unset, the model's own limit.
                    type: integer
                    maximum: 2147483647
                    minimum: 1
                  tokenSecretRef:
                    description: A Hugging Face token.
                    type: object
                    properties:
                      name:
                        description: The Secret's name, in the PDCluster's namespace.
                        type: string
                        maxLength: 1024
                        pattern: ^[^ \t\r\n]+$
                      key:
                        description: The key within the Secret.
                        type: string
                        maxLength: 1024
                        pattern: ^[^ \t\r\n]+$
                    required:
                    - name
                    - key
                  cacheClaimName:
                    description: A PersistentVolumeClaim for downloads.
                    type: string
                    maxLength: 1024
                    pattern: ^[^ \t\r\n]+$
                  volume:
                    description: Any volume source, mounted read-only. `name` is then a path inside it.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                required:
                - name
              image:
                description: The engine image. If unset, pinned to the chart's engine image at creation.
                type: string
                maxLength: 1024
                pattern: ^[^ \t\r\n]+$
              imagePullSecrets:
                description: Secrets for pulling the image.
                type: array
                items:
                  type: object
                  properties:
                    name:
                      description: The Secret's name, in the PDCluster's namespace.
                      type: string
                      maxLength: 1024
                      pattern: ^[^ \t\r\n]+$
                  required:
                  - name
              prefill:
                description: The workers that compute prompts.
                type: object
                properties:
                  replicas:
                    description: Workers. If set, the count is pinned. If unset, it starts at 1 and the PDPool owns it.
                    type: integer
                    maximum: 1000
                    minimum: 0
                  tensorParallel:
                    description: Ranks that share each layer.
                    type: integer
                    maximum: 128
                    minimum: 1
                    default: 1
                  pipelineParallel:
                    description: Stages that the layers are divided into.
                    type: integer
                    maximum: 128
                    minimum: 1
                    default: 1
                  podsPerReplica:
                    description: Pods that one worker spans. It must divide `tensorParallel` × `pipelineParallel`.
                    type: integer
                    maximum: 256
                    minimum: 1
                    default: 1
                  workerTopologyKey:
                    description: A node label. The pods of one worker go to nodes that share its value.
                    type: string
                    maxLength: 1024
                    pattern: ^[^ \t\r\n]+$
                  device:
                    description: '`Cuda` asks for one GPU a rank. `Auto` is CUDA when `resources` ask for GPUs or, on a local
                      fleet, when the machine has one.'
                    enum:
                    - Auto
                    - Cpu
                    - Cuda
                    type: string
                    default: Auto
                  gpuResourceName:
                    description: The resource to ask for. If empty, none is asked for, and the template claims the devices.
                    type: string
                    maxLength: 317
                    default: nvidia.com/gpu
                  kvCacheTokens:
                    description: A worker's KV cache. If unset, sized from free GPU memory or, on a CPU, to at least one full
                      context.
                    type: integer
                    maximum: 2147483647
                    minimum: 1
                  hostCacheTokens:
                    description: Host memory for evicted prefixes and preempted requests.
                    type: integer
                    maximum: 2147483647
                    minimum: 0
                    default: 0
                  maxBatchTokens:
                    description: The most tokens in one step. If unset, chosen by device.
                    type: integer
                    maximum: 2147483647
                    minimum: 1
                  maxBatchRequests:
                    description: The most requests in one step. If unset, chosen by device.
                    type: integer
                    maximum: 2147483647
                    minimum: 1
                  rollout:
                    description: If unset, the pool surges by one worker. If that one stays unschedulable for a minute, workers
                      are replaced in place, one at a time, but never the last serving pair.
                    type: object
                    properties:
                      maxSurge:
                        description: 'Workers above `replicas` during a rollout: a number, or a percentage rounded up. If
                          unset, 1.'
                        x-kubernetes-int-or-string: true
                        pattern: ^(100|[1-9]?[0-9])%$
                        minimum: 0
                      maxUnavailable:
                        description: 'Workers that may be missing during a rollout: a number, or a percentage rounded down.
                          If unset, 0, or 1 when `maxSurge` is 0.'
                        x-kubernetes-int-or-string: true
                        pattern: ^(100|[1-9]?[0-9])%$
                        minimum: 0
                    x-kubernetes-validations:
                    - rule: '!(has(self.maxSurge) && string(self.maxSurge) in [''0'', ''0%''] && has(self.maxUnavailable)
                        && string(self.maxUnavailable) in [''0'', ''0%''])'
                      fieldPath: .maxUnavailable
                      message: cannot be 0 when maxSurge is 0, or no worker could ever be replaced; raise one of them
                    default: {}
                  resources:
                    description: Of each pod's engine container. They win over `template`.
                    type: object
                    properties:
                      requests:
                        description: What each pod is guaranteed.
                        type: object
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                          pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                          minimum: 0
                      limits:
                        description: The most that each pod may use.
                        type: object
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                          pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                          minimum: 0
                      claims:
                        description: The resource claims that the container uses.
                        type: array
                        items:
                          type: object
                          properties:
                            name:
                              description: An entry of the pod template's `resourceClaims`.
                              type: string
                              maxLength: 1024
                              pattern: ^[^ \t\r\n]+$
                            request:
                              description: One request of that claim. If unset, all of them.
                              type: string
                              maxLength: 1024
                              pattern: ^[^ \t\r\n]+$
                          required:
                          - name
                    default: {}
                  template:
                    description: A pod template, merged as `kubectl patch` would. Its container is named `engine`.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                x-kubernetes-validations:
                - rule: '!has(self.podsPerReplica) || self.podsPerReplica < 1 || (self.tensorParallel * self.pipelineParallel)
                    % self.podsPerReplica == 0'
                  fieldPath: .podsPerReplica
                  message: must divide tensorParallel × pipelineParallel
                default: {}
              decode:
                description: The workers that generate.
                type: object
                properties:
                  replicas:
                    description: Workers. If set, the count is pinned. If unset, it starts at 1 and the PDPool owns it.
                    type: integer
                    maximum: 1000
                    minimum: 0
                  tensorParallel:
                    description: Ranks that share each layer.
                    type: integer
                    maximum: 128
                    minimum: 1
                    default: 1
                  pipelineParallel:
                    description: Stages that the layers are divided into.
                    type: integer
                    maximum: 128
                    minimum: 1
                    default: 1
                  podsPerReplica:
                    description: Pods that one worker spans. It must divide `tensorParallel` × `pipelineParallel`.
                    type: integer
                    maximum: 256
                    minimum: 1
                    default: 1
                  workerTopologyKey:
                    description: A node label. The pods of one worker go to nodes that share its value.
                    type: string
                    maxLength: 1024
                    pattern: ^[^ \t\r\n]+$
                  device:
                    description: '`Cuda` asks for one GPU a rank. `Auto` is CUDA when `resources` ask for GPUs or, on a local
                      fleet, when the machine has one.'
                    enum:
                    - Auto
                    - Cpu
                    - Cuda
                    type: string
                    default: Auto
                  gpuResourceName:
                    description: The resource to ask for. If empty, none is asked for, and the template claims the devices.
                    type: string
                    maxLength: 317
                    default: nvidia.com/gpu
                  kvCacheTokens:
                    description: A worker's KV cache. If unset, sized from free GPU memory or, on a CPU, to at least one full
                      context.
                    type: integer
                    maximum: 2147483647
                    minimum: 1
                  hostCacheTokens:
                    description: Host memory for evicted prefixes and preempted requests.
                    type: integer
                    maximum: 2147483647
                    minimum: 0
                    default: 0
                  maxBatchTokens:
                    description: The most tokens in one step. If unset, chosen by device.
                    type: integer
                    maximum: 2147483647
                    minimum: 1
                  maxBatchRequests:
                    description: The most requests in one step. If unset, chosen by device.
                    type: integer
                    maximum: 2147483647
                    minimum: 1
                  rollout:
                    description: If unset, the pool surges by one worker. If that one stays unschedulable for a minute, workers
                      are replaced in place, one at a time, but never the last serving pair.
                    type: object
                    properties:
                      maxSurge:
                        description: 'Workers above `replicas` during a rollout: a number, or a percentage rounded up. If
                          unset, 1.'
                        x-kubernetes-int-or-string: true
                        pattern: ^(100|[1-9]?[0-9])%$
                        minimum: 0
                      maxUnavailable:
                        description: 'Workers that may be missing during a rollout: a number, or a percentage rounded down.
                          If unset, 0, or 1 when `maxSurge` is 0.'
                        x-kubernetes-int-or-string: true
                        pattern: ^(100|[1-9]?[0-9])%$
                        minimum: 0
                    x-kubernetes-validations:
                    - rule: '!(has(self.maxSurge) && string(self.maxSurge) in [''0'', ''0%''] && has(self.maxUnavailable)
                        && string(self.maxUnavailable) in [''0'', ''0%''])'
                      fieldPath: .maxUnavailable
                      message: cannot be 0 when maxSurge is 0, or no worker could ever be replaced; raise one of them
                    default: {}
                  resources:
                    description: Of each pod's engine container. They win over `template`.
                    type: object
                    properties:
                      requests:
                        description: What each pod is guaranteed.
                        type: object
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                          pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                          minimum: 0
                      limits:
                        description: The most that each pod may use.
                        type: object
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                          pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                          minimum: 0
                      claims:
                        description: The resource claims that the container uses.
                        type: array
                        items:
                          type: object
                          properties:
                            name:
                              description: An entry of the pod template's `resourceClaims`.
                              type: string
                              maxLength: 1024
                              pattern: ^[^ \t\r\n]+$
                            request:
                              description: One request of that claim. If unset, all of them.
                              type: string
                              maxLength: 1024
                              pattern: ^[^ \t\r\n]+$
                          required:
                          - name
                    default: {}
                  template:
                    description: A pod template, merged as `kubectl patch` would. Its container is named `engine`.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                x-kubernetes-validations:
                - rule: '!has(self.podsPerReplica) || self.podsPerReplica < 1 || (self.tensorParallel * self.pipelineParallel)
                    % self.podsPerReplica == 0'
                  fieldPath: .podsPerReplica
                  message: must divide tensorParallel × pipelineParallel
                default: {}
              coordinator:
                description: The servers that take requests and route them.
                type: object
                properties:
                  replicas:
                    description: Coordinators. A local fleet runs one.
                    type: integer
                    maximum: 1000
                    minimum: 0
                    default: 2
                  apiKeySecretRef:
                    description: The key that clients must present. On a local fleet, set the variable `PDCLUSTER_API_KEY`.
                    type: object
                    properties:
                      name:
                        description: The Secret's name, in the PDCluster's namespace.
                        type: string
                        maxLength: 1024
                        pattern: ^[^ \t\r\n]+$
                      key:
                        description: The key within the Secret.
                        type: string
                        maxLength: 1024
                        pattern: ^[^ \t\r\n]+$
                    required:
                    - name
                    - key
                  maxQueuedRequests:
                    description: Requests that may wait at each coordinator. Any more get `overloaded`.
                    type: integer
                    maximum: 2147483647
                    minimum: 1
                    default: 1024
                  resources:
                    description: Of each pod's engine container. They win over `template`.
                    type: object
                    properties:
                      requests:
                        description: What each pod is guaranteed.
                        type: object
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                          pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                          minimum: 0
                      limits:
                        description: The most that each pod may use.
                        type: object
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                          pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                          minimum: 0
                      claims:
                        description: The resource claims that the container uses.
                        type: array
                        items:
                          type: object
                          properties:
                            name:
                              description: An entry of the pod template's `resourceClaims`.
                              type: string
                              maxLength: 1024
                              pattern: ^[^ \t\r\n]+$
                            request:
                              description: One request of that claim. If unset, all of them.
                              type: string
                              maxLength: 1024
                              pattern: ^[^ \t\r\n]+$
                          required:
                          - name
                    default: {}
                  template:
                    description: A pod template, merged as `kubectl patch` would. Its container is named `engine`.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                default: {}
              kvCache:
                description: How KV is kept and moved.
                type: object
                properties:
                  blockSize:
                    description: Tokens in one block.
                    type: integer
                    maximum: 1024
                    minimum: 1
                    default: 16
                  transport:
                    description: What moves KV between workers. `Auto` is NIXL wherever it is installed.
                    enum:
                    - Auto
                    - Nixl
                    - Tcp
                    type: string
                    default: Auto
                  requireRdma:
                    description: 'Never fall back to TCP: fail at start, naming what is missing.'
                    type: boolean
                    default: false
                  prefixCaching:
                    description: Reuse the KV of prompt prefixes that were seen before.
                    type: boolean
                    default: true
                  verifyChecksums:
                    description: Check the bytes of every transfer.
                    type: boolean
                    default: false
                x-kubernetes-validations:
                - rule: '!(has(self.requireRdma) && self.requireRdma && self.transport == ''Tcp'')'
                  fieldPath: .requireRdma
                  message: cannot be true when transport is Tcp; use transport Auto or Nixl
                default: {}
              routing:
                description: How requests find workers.
                type: object
                properties:
                  disaggregation:
                    description: '`Adaptive` lets a decode worker prefill for itself when that is cheaper.'
                    enum:
                    - Always
                    - Adaptive
                    type: string
                    default: Always
                  maxRetries:
                    description: How often a request may resume elsewhere after its worker is lost. With 0 it fails.
                    type: integer
                    maximum: 100
                    minimum: 0
                    default: 0
                default: {}
              timeouts:
                description: Deadlines. Fractions of a second are allowed.
                type: object
                properties:
                  peerSeconds:
                    description: Silence before a peer is lost.
                    type: number
                    maximum: 604800
                    exclusiveMinimum: true
                    default: 3
                    minimum: 0
                  transferSeconds:
                    description: One KV read.
                    type: number
                    maximum: 604800
                    exclusiveMinimum: true
                    default: 10
                    minimum: 0
                  stallSeconds:
                    description: One step.
                    type: number
                    maximum: 604800
                    exclusiveMinimum: true
                    default: 60
                    minimum: 0
                  replaceSeconds:
                    description: A worker that is running, but lost to every coordinator for this long, is replaced.
                    type: number
                    maximum: 604800
                    exclusiveMinimum: true
                    default: 30
                    minimum: 0
                  startupSeconds:
                    description: Download and load.
                    type: number
                    maximum: 604800
                    exclusiveMinimum: true
                    default: 1800
                    minimum: 0
                  queueSeconds:
                    description: A request's wait for room.
                    type: number
                    maximum: 604800
                    exclusiveMinimum: true
                    default: 60
                    minimum: 0
                  drainSeconds:
                    description: Finishing streams after SIGTERM. The pods' grace period follows from it.
                    type: number
                    maximum: 604800
                    exclusiveMinimum: true
                    default: 120
                    minimum: 0
                default: {}
              rollout:
                description: Controls the rollouts of both pools and of the coordinators.
                type: object
                properties:
                  paused:
                    description: Holds the pools' and the coordinators' rollouts where they are. Healing and scaling go on.
                    type: boolean
                    default: false
                  progressDeadlineSeconds:
                    description: With no worker becoming ready for this long, `Progressing` says `ProgressDeadlineExceeded`.
                    type: number
                    maximum: 604800
                    exclusiveMinimum: true
                    default: 3600
                    minimum: 0
                default: {}
            required:
            - model
          status:
            type: object
            properties:
              observedGeneration:
                description: The generation of the spec that this status describes.
                type: integer
              endpoint:
                description: The API's base URL.
                type: string
              modelRevision:
                description: The commit that the first worker loaded, and that every later one is told to load.
                type: string
              modelSource:
                description: A hash of the model fields that `modelRevision` belongs to.
                type: string
              engineImages:
                description: The chart's engine images, by device, when this PDCluster was created.
                type: object
                additionalProperties:
                  type: string
              kvTransport:
                description: Nixl or Tcp, as observed.
                type: string
              changedAt:
                description: When the work that `Progressing` reports began. Unset when there is none.
                type: string
                format: date-time
              prefill:
                description: The prefill pool.
                type: object
                properties:
                  desiredReplicas:
                    description: Workers asked for, by the spec or through the PDPool.
                    type: integer
                  replicas:
                    description: Workers that exist, apart from those that are leaving.
                    type: integer
                  readyReplicas:
                    description: Workers that take requests.
                    type: integer
                  updatedReplicas:
                    description: Workers at `revision`.
                    type: integer
                  drainingReplicas:
                    description: Workers that are leaving.
                    type: integer
                  revision:
                    description: The hash of the spec fields that this pool's workers depend on.
                    type: string
                  device:
                    description: Cpu or Cuda.
                    type: string
                  image:
                    description: The image that workers at `revision` run.
                    type: string
                  inPlace:
                    description: Whether this rollout found no room to surge, and replaces workers in place.
                    type: boolean
                  stableBlueprint:
                    description: The last revision that rolled out, from which old workers are healed during a rollout.
                    type: string
                  incarnations:
                    description: Workers ever created, so that no two share an incarnation, whatever the clock does.
                    type: integer
                  workers:
                    description: Every worker, recorded before its pods are created or deleted.
                    type: array
                    items:
                      type: object
                      properties:
                        name:
                          description: A failed worker's replacement takes its name.
                          type: string
                        incarnation:
                          description: Never reused.
                          type: string
                        revision:
                          description: The hash of the spec that it runs.
                          type: string
                        pods:
                          description: How many pods it spans.
                          type: integer
                        scheduledPods:
                          description: How many of them have a node.
                          type: integer
                        state:
                          description: Where it is in its life.
                          enum:
                          - Creating
                          - Starting
                          - Joining
                          - Ready
                          - Lost
                          - Failed
                          - Draining
                          - Stopping
                          type: string
                        since:
                          description: When it entered that state or, while it starts, last had a pod scheduled.
                          type: string
                          format: date-time
                        fingerprint:
                          description: Workers pair only when their fingerprints agree.
                          type: string
                        kernels:
                          description: The name of the kernels that run the model on this worker.
                          type: string
                        warnings:
                          description: What makes the worker serve more slowly than it should. A warning makes the cluster
                            `Degraded`, but the worker stays ready and is not replaced. In each pool, only the first 10 workers
                            with warnings keep their messages.
                          type: array
                          items:
                            description: Something that makes a worker serve more slowly than it should.
                            type: object
                            properties:
                              reason:
                                description: The cause as one word, such as `KernelFallback` or `SlowKvTransport`.
                                type: string
                              message:
                                description: The cause and the way out, as plain text that the worker wrote.
                                type: string
                            required:
                            - reason
                        problem:
                          description: What keeps its pods from running.
                          type: object
                          properties:
                            reason:
                              description: The cause, in one word.
                              type: string
                            message:
                              description: The cause, in plain words.
                              type: string
                            exitCode:
                              description: Of the process that failed.
                              type: integer
                          required:
                          - reason
                          - message
                        failures:
                          description: How many incarnations in a row have failed.
                          type: integer
                        lastFailure:
                          description: Why the latest of them failed.
                          type: object
                          properties:
                            reason:
                              description: The cause, in one word.
                              type: string
                            message:
                              description: The cause, in plain words.
                              type: string
                            exitCode:
                              description: Of the process that failed.
                              type: integer
                          required:
                          - reason
                          - message
                        retryAt:
                          description: When a failed worker is tried again. Unset if only a change of spec can help.
                          type: string
                          format: date-time
                      required:
                      - name
                      - incarnation
                      - revision
                      - state
                      - since
              decode:
                description: The decode pool.
                type: object
                properties:
                  desiredReplicas:
                    description: Workers asked for, by the spec or through the PDPool.
                    type: integer
                  replicas:
                    description: Workers that exist, apart from those that are leaving.
                    type: integer
                  readyReplicas:
                    description: Workers that take requests.
                    type: integer
                  updatedReplicas:
                    description: Workers at `revision`.
                    type: integer
                  drainingReplicas:
                    description: Workers that are leaving.
                    type: integer
                  revision:
                    description: The hash of the spec fields that this pool's workers depend on.
                    type: string
                  device:
                    description: Cpu or Cuda.
                    type: string
                  image:
                    description: The image that workers at `revision` run.
                    type: string
                  inPlace:
                    description: Whether this rollout found no room to surge, and replaces workers in place.
                    type: boolean
                  stableBlueprint:
                    description: The last revision that rolled out, from which old workers are healed during a rollout.
                    type: string
                  incarnations:
                    description: Workers ever created, so that no two share an incarnation, whatever the clock does.
                    type: integer
                  workers:
                    description: Every worker, recorded before its pods are created or deleted.
                    type: array
                    items:
                      type: object
                      properties:
                        name:
                          description: A failed worker's replacement takes its name.
                          type: string
                        incarnation:
                          description: Never reused.
                          type: string
                        revision:
                          description: The hash of the spec that it runs.
                          type: string
                        pods:
                          description: How many pods it spans.
                          type: integer
                        scheduledPods:
                          description: How many of them have a node.
                          type: integer
                        state:
                          description: Where it is in its life.
                          enum:
                          - Creating
                          - Starting
                          - Joining
                          - Ready
                          - Lost
                          - Failed
                          - Draining
                          - Stopping
                          type: string
                        since:
                          description: When it entered that state or, while it starts, last had a pod scheduled.
                          type: string
                          format: date-time
                        fingerprint:
                          description: Workers pair only when their fingerprints agree.
                          type: string
                        kernels:
                          description: The name of the kernels that run the model on this worker.
                          type: string
                        warnings:
                          description: What makes the worker serve more slowly than it should. A warning makes the cluster
                            `Degraded`, but the worker stays ready and is not replaced. In each pool, only the first 10 workers
                            with warnings keep their messages.
                          type: array
                          items:
                            description: Something that makes a worker serve more slowly than it should.
                            type: object
                            properties:
                              reason:
                                description: The cause as one word, such as `KernelFallback` or `SlowKvTransport`.
                                type: string
                              message:
                                description: The cause and the way out, as plain text that the worker wrote.
                                type: string
                            required:
                            - reason
                        problem:
                          description: What keeps its pods from running.
                          type: object
                          properties:
                            reason:
                              description: The cause, in one word.
                              type: string
                            message:
                              description: The cause, in plain words.
                              type: string
                            exitCode:
                              description: Of the process that failed.
                              type: integer
                          required:
                          - reason
                          - message
                        failures:
                          description: How many incarnations in a row have failed.
                          type: integer
                        lastFailure:
                          description: Why the latest of them failed.
                          type: object
                          properties:
                            reason:
                              description: The cause, in one word.
                              type: string
                            message:
                              description: The cause, in plain words.
                              type: string
                            exitCode:
                              description: Of the process that failed.
                              type: integer
                          required:
                          - reason
                          - message
                        retryAt:
                          description: When a failed worker is tried again. Unset if only a change of spec can help.
                          type: string
                          format: date-time
                      required:
                      - name
                      - incarnation
                      - revision
                      - state
                      - since
              conditions:
                description: Available, Ready, Progressing and Degraded.
                type: array
                items:
                  type: object
                  properties:
                    type:
                      description: 'Available: can serve. Ready: all as specified. Progressing: getting there. Degraded: a
                        fault.'
                      enum:
                      - Available
                      - Ready
                      - Progressing
                      - Degraded
                      type: string
                    status:
                      description: Whether it holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: The cause, in one word.
                      type: string
                    message:
                      description: The cause, in plain words.
                      type: string
                    lastTransitionTime:
                      description: When `status` last changed.
                      type: string
                      format: date-time
                    observedGeneration:
                      description: The generation of the spec that it describes.
                      type: integer
                  required:
                  - type
                  - status
                  - reason
                  - lastTransitionTime
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
