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
                description: The model to serve, and where to find it.
                type: object
                properties:
                  name:
                    description: The model to serve, given as a Hugging Face id or as the path of a folder.
                    type: string
                    maxLength: 1024
                    pattern: ^[^,]+$
                  revision:
                    description: The Hugging Face branch, tag or commit to load. All workers are pinned to the commit that
                      the first one loaded.
                    type: string
                    maxLength: 1024
                    pattern: ^[^ \t\r\n]+$
                  servedNames:
                    description: The model names that clients may use in API requests. If the list is empty, they are `model.name`
                      and the PDCluster's name.
                    type: array
                    items:
                      type: string
                      maxLength: 1024
                      pattern: ^[^,]+$
                    maxItems: 64
                  dtype:
                    description: The data type of the weights, and of the KV cache unless `kvCache.dtype` says otherwise.
                    enum:
                    - auto
                    - bfloat16
                    - float16
                    - float32
                    type: string
                    default: auto
                  maxContextTokens:
                    description: The maximum context length, which counts the prompt and the completion (`max_model_len` in
                      vLLM). If it is unset, the model's own limit applies.
                    type: integer
                    maximum: 2147483647
                    minimum: 1
                  quantize:
                    description: Quantizes plain weights while they load, to 8-bit or 4-bit integers or to 8-bit floats. Leave
                      it unset for a checkpoint that is already quantized.
                    enum:
                    - Int8
                    - Int4
                    - Fp8
                    type: string
                  configOverrides:
                    description: Keys that are merged into the model's `config.json`, for example to turn YaRN on (`hf_overrides`
                      in vLLM). They may take up to 16,384 bytes as JSON, in up to 8 levels.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  chatTemplate:
                    description: A Jinja chat template to use in place of the model's own. Changing it, or either of the two
                      formats, replaces the coordinators and no worker.
                    type: string
                    maxLength: 32000
                    pattern: ^[^\x00]+$
                  toolFormat:
                    description: How the model writes tool calls. `Auto` reads that from the chat template. With `None`, a
                      call that the model makes by its own choice stays in the answer's text.
                    enum:
                    - Auto
                    - None
                    - Hermes
                    - Qwen3Coder
                    - Llama
                    - Functionary
                    - Mistral
                    - MistralNemo
                    - DeepSeekV3
                    - DeepSeekV31
                    - Kimi
                    - Glm
                    - Granite
                    - Harmony
                    type: string
                    default: Auto
                  reasoningFormat:
                    description: How the model marks its reasoning. `Auto` reads that from the chat template. With `None`,
                      the reasoning stays in the answer's text.
                    enum:
                    - Auto
                    - None
                    - Think
                    - Granite
                    - Mistral
                    - Harmony
                    type: string
                    default: Auto
                  tokenSecretRef:
                    description: The Secret that holds a Hugging Face access token, for gated or private models.
                    type: object
                    properties:
                      name:
                        description: The name of a Secret in the PDCluster's namespace.
                        type: string
                        maxLength: 1024
                        pattern: ^[^ \t\r\n]+$
                      key:
                        description: The key of the entry within the Secret.
                        type: string
                        maxLength: 1024
                        pattern: ^[^ \t\r\n]+$
                    required:
                    - name
                    - key
                  cacheClaimName:
                    description: The name of a PersistentVolumeClaim in which downloaded models are cached.
                    type: string
                    maxLength: 1024
                    pattern: ^[^ \t\r\n]+$
                  volume:
                    description: Any Kubernetes volume source that holds the model. It is mounted read-only, and `name` is
                      then a path inside it.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                required:
                - name
              engine:
                description: The engine that the workers compute with.
                type: object
                properties:
                  name:
                    description: 'The engine that computes: pdcluster''s own, or [stock vLLM](vllm.md). Changing it is an
                      ordinary rollout.'
                    enum:
                    - Native
                    - Vllm
                    type: string
                    default: Native
                  image:
                    description: vLLM's image. If it is unset, it is the vLLM project's own, at the version that is tested.
                      A local fleet runs the `vllm` on its `PATH`. Only `Vllm` uses it.
                    type: string
                    maxLength: 1024
                    pattern: ^[^ \t\r\n]+$
                  args:
                    description: More arguments for `vllm serve`. A flag that follows from the spec is refused. Only `Vllm`
                      uses them.
                    type: array
                    items:
                      type: string
                      maxLength: 2048
                      pattern: ^[^\x00]*$
                    maxItems: 64
                x-kubernetes-validations:
                - rule: '!has(self.args) || self.args.all(a, a.startsWith(''--'') ? !'' --host --port --uds --config --api-key
                    --root-path --ssl-keyfile --ssl-certfile --headless --enable-scale-out --model --revision --dtype --quantization
                    --max-model-len --hf-overrides --served-model-name --generation-config --tokenizer --skip-tokenizer-init
                    --chat-template --default-chat-template-kwargs --max-logprobs --reasoning-parser --tool-call-parser --enable-auto-tool-choice
                    --structured-outputs-config --tensor-parallel-size --pipeline-parallel-size --data-parallel-size --nnodes
                    --node-rank --master-addr --master-port --max-num-seqs --max-num-batched-tokens --num-gpu-blocks-override
                    --block-size --kv-cache-dtype --enable-prefix-caching --no-enable-prefix-caching --kv-transfer-config
                    --disable-log-stats''.contains('' '' + a.find(''^--[a-z_-]*'').replace(''_'', ''-'')) : !a.matches(''^-(tp|pp|dp|n|r)([=.
                    ]|$)''))'
                  fieldPath: .args
                  message: has a flag that the operator sets or relies on; use the spec's own field for it
                default: {}
              image:
                description: The container image of the workers and the coordinators. If it is unset, they keep the engine
                  image that the Helm chart named when this PDCluster was created. With vLLM as the engine, it runs the adapter,
                  and `engine.image` runs vLLM.
                type: string
                maxLength: 1024
                pattern: ^[^ \t\r\n]+$
              imagePullSecrets:
                description: The Secrets that are used to pull the image from a private registry.
                type: array
                items:
                  type: object
                  properties:
                    name:
                      description: The name of a Secret in the PDCluster's namespace.
                      type: string
                      maxLength: 1024
                      pattern: ^[^ \t\r\n]+$
                  required:
                  - name
              prefill:
                description: The pool of prefill workers, which compute prompts and so determine the time to first token (TTFT).
                type: object
                properties:
                  replicas:
                    description: The number of workers. If it is set, the pool is pinned to that size. If it is unset, the
                      pool starts with one worker, and `autoscaling`, `kubectl scale` or another autoscaler (HPA or KEDA)
                      sets its size through the PDPool.
                    type: integer
                    maximum: 1000
                    minimum: 0
                  tensorParallel:
                    description: The tensor parallel (TP) size, which is the number of ranks that each layer is split across.
                      On GPUs, each rank uses one GPU.
                    type: integer
                    maximum: 128
                    minimum: 1
                    default: 1
                  pipelineParallel:
                    description: The pipeline parallel (PP) size, which is the number of stages that the layers are divided
                      into.
                    type: integer
                    maximum: 128
                    minimum: 1
                    default: 1
                  podsPerReplica:
                    description: The number of pods that one worker spans, for multi-node inference. It must divide `tensorParallel`
                      × `pipelineParallel`.
                    type: integer
                    maximum: 256
                    minimum: 1
                    default: 1
                  workerTopologyKey:
                    description: The key of a node label, such as a zone or a rack. The pods of one worker are placed on nodes
                      that have the same value for it.
                    type: string
                    maxLength: 1024
                    pattern: ^[^ \t\r\n]+$
                  device:
                    description: The device that the workers run on. `Cuda` requests one GPU for each rank. `Auto` chooses
                      CUDA when `resources` request GPUs or, on a local fleet, when the machine has a GPU.
                    enum:
                    - Auto
                    - Cpu
                    - Cuda
                    type: string
                    default: Auto
                  gpuResourceName:
                    description: The name of the Kubernetes resource by which GPUs are requested. If it is empty, none is
                      requested, and `template` must claim the devices.
                    type: string
                    maxLength: 317
                    default: nvidia.com/gpu
                  kvCacheTokens:
                    description: The size of each worker's KV cache, in tokens. If it is unset, the cache is sized from the
                      free GPU memory or, on a CPU, to hold at least one full context.
                    type: integer
                    maximum: 2147483647
                    minimum: 1
                  hostCacheTokens:
                    description: The size of each worker's KV cache in host memory (CPU offloading), in tokens. It keeps evicted
                      prefixes and preempted requests. The value 0 turns it off.
                    type: integer
                    maximum: 2147483647
                    minimum: 0
                    default: 0
                  maxBatchTokens:
                    description: The most tokens that one step computes (`max_num_batched_tokens` in vLLM). Chunked prefill
                      splits longer prompts at this size, so a smaller value lowers the inter-token latency (ITL) of requests
                      that share those steps. If it is unset, it is 8192 on a GPU and 512 on a CPU.
                    type: integer
                    maximum: 2147483647
                    minimum: 1
                  maxBatchRequests:
                    description: The most requests that continuous batching puts into one step (`max_num_seqs` in vLLM). If
                      it is unset, it is 256 on a GPU and 64 on a CPU.
                    type: integer
                    maximum: 2147483647
                    minimum: 1
                  rollout:
                    description: The limits of this pool's rolling updates. If they are unset, the pool surges by one worker.
                      If other pods leave it no room for a minute, workers are replaced in place, one at a time, but the last
                      serving pair of prefill and decode workers is kept.
                    type: object
                    properties:
                      maxSurge:
                        description: How many workers above `replicas` may exist during a rolling update. It is a number,
                          or a percentage that is rounded up. If it is unset, it is 1.
                        x-kubernetes-int-or-string: true
                        pattern: ^(100|[1-9]?[0-9])%$
                        minimum: 0
                      maxUnavailable:
                        description: How many workers may be unavailable during a rolling update. It is a number, or a percentage
                          that is rounded down. If it is unset, it is 0, or 1 when `maxSurge` is 0.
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
                    description: The resources of each pod's engine container, or of vLLM's. They override those in `template`.
                    type: object
                    properties:
                      requests:
                        description: The resources, such as CPU and memory, that each pod is guaranteed.
                        type: object
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                          pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                          minimum: 0
                      limits:
                        description: The most that each pod may use of each resource.
                        type: object
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                          pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                          minimum: 0
                      claims:
                        description: The resource claims that the container uses, for dynamic resource allocation (DRA).
                        type: array
                        items:
                          type: object
                          properties:
                            name:
                              description: The name of an entry in the pod template's `resourceClaims`.
                              type: string
                              maxLength: 1024
                              pattern: ^[^ \t\r\n]+$
                            request:
                              description: The name of one request of that claim. If it is unset, the container uses all of
                                them.
                              type: string
                              maxLength: 1024
                              pattern: ^[^ \t\r\n]+$
                          required:
                          - name
                    default: {}
                  template:
                    description: A pod template for settings such as node selectors, tolerations and variables. It is merged
                      into the operator's pod as `kubectl patch` would merge it. The container is named `engine`, and vLLM's,
                      if there is one, `vllm`.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                x-kubernetes-validations:
                - rule: '!has(self.podsPerReplica) || self.podsPerReplica < 1 || (self.tensorParallel * self.pipelineParallel)
                    % self.podsPerReplica == 0'
                  fieldPath: .podsPerReplica
                  message: must divide tensorParallel × pipelineParallel
                default: {}
              decode:
                description: The pool of decode workers, which generate tokens and so determine the inter-token latency (ITL).
                type: object
                properties:
                  replicas:
                    description: The number of workers. If it is set, the pool is pinned to that size. If it is unset, the
                      pool starts with one worker, and `autoscaling`, `kubectl scale` or another autoscaler (HPA or KEDA)
                      sets its size through the PDPool.
                    type: integer
                    maximum: 1000
                    minimum: 0
                  tensorParallel:
                    description: The tensor parallel (TP) size, which is the number of ranks that each layer is split across.
                      On GPUs, each rank uses one GPU.
                    type: integer
                    maximum: 128
                    minimum: 1
                    default: 1
                  pipelineParallel:
                    description: The pipeline parallel (PP) size, which is the number of stages that the layers are divided
                      into.
                    type: integer
                    maximum: 128
                    minimum: 1
                    default: 1
                  podsPerReplica:
                    description: The number of pods that one worker spans, for multi-node inference. It must divide `tensorParallel`
                      × `pipelineParallel`.
                    type: integer
                    maximum: 256
                    minimum: 1
                    default: 1
                  workerTopologyKey:
                    description: The key of a node label, such as a zone or a rack. The pods of one worker are placed on nodes
                      that have the same value for it.
                    type: string
                    maxLength: 1024
                    pattern: ^[^ \t\r\n]+$
                  device:
                    description: The device that the workers run on. `Cuda` requests one GPU for each rank. `Auto` chooses
                      CUDA when `resources` request GPUs or, on a local fleet, when the machine has a GPU.
                    enum:
                    - Auto
                    - Cpu
                    - Cuda
                    type: string
                    default: Auto
                  gpuResourceName:
                    description: The name of the Kubernetes resource by which GPUs are requested. If it is empty, none is
                      requested, and `template` must claim the devices.
                    type: string
                    maxLength: 317
                    default: nvidia.com/gpu
                  kvCacheTokens:
                    description: The size of each worker's KV cache, in tokens. If it is unset, the cache is sized from the
                      free GPU memory or, on a CPU, to hold at least one full context.
                    type: integer
                    maximum: 2147483647
                    minimum: 1
                  hostCacheTokens:
                    description: The size of each worker's KV cache in host memory (CPU offloading), in tokens. It keeps evicted
                      prefixes and preempted requests. The value 0 turns it off.
                    type: integer
                    maximum: 2147483647
                    minimum: 0
                    default: 0
                  maxBatchTokens:
                    description: The most tokens that one step computes (`max_num_batched_tokens` in vLLM). Chunked prefill
                      splits longer prompts at this size, so a smaller value lowers the inter-token latency (ITL) of requests
                      that share those steps. If it is unset, it is 8192 on a GPU and 512 on a CPU.
                    type: integer
                    maximum: 2147483647
                    minimum: 1
                  maxBatchRequests:
                    description: The most requests that continuous batching puts into one step (`max_num_seqs` in vLLM). If
                      it is unset, it is 256 on a GPU and 64 on a CPU.
                    type: integer
                    maximum: 2147483647
                    minimum: 1
                  rollout:
                    description: The limits of this pool's rolling updates. If they are unset, the pool surges by one worker.
                      If other pods leave it no room for a minute, workers are replaced in place, one at a time, but the last
                      serving pair of prefill and decode workers is kept.
                    type: object
                    properties:
                      maxSurge:
                        description: How many workers above `replicas` may exist during a rolling update. It is a number,
                          or a percentage that is rounded up. If it is unset, it is 1.
                        x-kubernetes-int-or-string: true
                        pattern: ^(100|[1-9]?[0-9])%$
                        minimum: 0
                      maxUnavailable:
                        description: How many workers may be unavailable during a rolling update. It is a number, or a percentage
                          that is rounded down. If it is unset, it is 0, or 1 when `maxSurge` is 0.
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
                    description: The resources of each pod's engine container, or of vLLM's. They override those in `template`.
                    type: object
                    properties:
                      requests:
                        description: The resources, such as CPU and memory, that each pod is guaranteed.
                        type: object
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                          pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                          minimum: 0
                      limits:
                        description: The most that each pod may use of each resource.
                        type: object
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                          pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                          minimum: 0
                      claims:
                        description: The resource claims that the container uses, for dynamic resource allocation (DRA).
                        type: array
                        items:
                          type: object
                          properties:
                            name:
                              description: The name of an entry in the pod template's `resourceClaims`.
                              type: string
                              maxLength: 1024
                              pattern: ^[^ \t\r\n]+$
                            request:
                              description: The name of one request of that claim. If it is unset, the container uses all of
                                them.
                              type: string
                              maxLength: 1024
                              pattern: ^[^ \t\r\n]+$
                          required:
                          - name
                    default: {}
                  template:
                    description: A pod template for settings such as node selectors, tolerations and variables. It is merged
                      into the operator's pod as `kubectl patch` would merge it. The container is named `engine`, and vLLM's,
                      if there is one, `vllm`.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                x-kubernetes-validations:
                - rule: '!has(self.podsPerReplica) || self.podsPerReplica < 1 || (self.tensorParallel * self.pipelineParallel)
                    % self.podsPerReplica == 0'
                  fieldPath: .podsPerReplica
                  message: must divide tensorParallel × pipelineParallel
                default: {}
              coordinator:
                description: The coordinators, which serve the OpenAI-compatible API and route requests to workers.
                type: object
                properties:
                  replicas:
                    description: The number of coordinators. A local fleet always runs one.
                    type: integer
                    maximum: 1000
                    minimum: 0
                    default: 2
                  apiKeySecretRef:
                    description: The Secret that holds the API key which clients must present. On a local fleet, set the variable
                      `PDCLUSTER_API_KEY` instead.
                    type: object
                    properties:
                      name:
                        description: The name of a Secret in the PDCluster's namespace.
                        type: string
                        maxLength: 1024
                        pattern: ^[^ \t\r\n]+$
                      key:
                        description: The key of the entry within the Secret.
                        type: string
                        maxLength: 1024
                        pattern: ^[^ \t\r\n]+$
                    required:
                    - name
                    - key
                  tenantsSecretRef:
                    description: 'The Secret that holds the [tenants](tenants.md): a YAML list of names, API keys, weights,
                      priorities and limits. A change takes effect without a restart. On a local fleet, set the variable `PDCLUSTER_TENANTS_FILE`
                      instead.'
                    type: object
                    properties:
                      name:
                        description: The name of a Secret in the PDCluster's namespace.
                        type: string
                        maxLength: 1024
                        pattern: ^[^ \t\r\n]+$
                      key:
                        description: The key of the entry within the Secret.
                        type: string
                        maxLength: 1024
                        pattern: ^[^ \t\r\n]+$
                    required:
                    - name
                    - key
                  tlsSecretRef:
                    description: A Secret of type `kubernetes.io/tls`, with which the API port speaks HTTPS. A renewed certificate
                      is served without a restart. On a local fleet, set the variables `PDCLUSTER_TLS_CERT_FILE` and `PDCLUSTER_TLS_KEY_FILE`
                      instead.
                    type: object
                    properties:
                      name:
                        description: The name of a Secret in the PDCluster's namespace.
                        type: string
                        maxLength: 1024
                        pattern: ^[^ \t\r\n]+$
                    required:
                    - name
                  keepAliveSeconds:
                    description: How long an idle HTTP connection stays open. Keep it above the idle time of any load balancer
                      in front, or the balancer may send a request on a connection that is just closing.
                    type: number
                    maximum: 604800
                    exclusiveMinimum: true
                    default: 620
                    minimum: 0
                  allowedOrigins:
                    description: The origins whose web pages may call the API (CORS), such as `https://chat.example.com`.
                      The entry `*` allows every origin.
                    type: array
                    items:
                      type: string
                      maxLength: 300
                      pattern: ^(\*|[a-z][a-z0-9+.-]*://[a-z0-9._:\[\]-]+)$
                    maxItems: 64
                  maxQueuedRequests:
                    description: The most requests that may wait in each coordinator's queue. Beyond that, the one with the
                      least claim to a place gets the error `overloaded`.
                    type: integer
                    maximum: 2147483647
                    minimum: 1
                    default: 1024
                  requestLog:
                    description: Whether each request writes [one line of JSON](traces.md#the-request-log) to standard output.
                      It has no text of a prompt or an answer.
                    type: boolean
                    default: false
                  otlpEndpoint:
                    description: The URL of a collector that takes [traces](traces.md#traces) as OTLP over HTTP, such as `http://collector:4318`.
                      The usual `OTEL_*` variables work too.
                    type: string
                    maxLength: 1024
                    pattern: ^https?://[A-Za-z0-9._:\[\]-]+(/[!-~]*)?$
                  resources:
                    description: The resources of each pod's engine container. They override those in `template`.
                    type: object
                    properties:
                      requests:
                        description: The resources, such as CPU and memory, that each pod is guaranteed.
                        type: object
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                          pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                          minimum: 0
                      limits:
                        description: The most that each pod may use of each resource.
                        type: object
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                          pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                          minimum: 0
                      claims:
                        description: The resource claims that the container uses, for dynamic resource allocation (DRA).
                        type: array
                        items:
                          type: object
                          properties:
                            name:
                              description: The name of an entry in the pod template's `resourceClaims`.
                              type: string
                              maxLength: 1024
                              pattern: ^[^ \t\r\n]+$
                            request:
                              description: The name of one request of that claim. If it is unset, the container uses all of
                                them.
                              type: string
                              maxLength: 1024
                              pattern: ^[^ \t\r\n]+$
                          required:
                          - name
                    default: {}
                  template:
                    description: A pod template for settings such as node selectors, tolerations and variables. It is merged
                      into the operator's pod as `kubectl patch` would merge it. The container is named `engine`.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                default: {}
              kvCache:
                description: How the KV cache is stored, reused and transferred.
                type: object
                properties:
                  blockSize:
                    description: The number of tokens in one block of the paged KV cache.
                    type: integer
                    maximum: 1024
                    minimum: 1
                    default: 16
                  dtype:
                    description: The dtype of the KV cache (`kv_cache_dtype` in vLLM). `auto` is the model's. `fp8` takes
                      half the memory of a 16-bit dtype and halves each KV transfer, and it changes answers slightly.
                    enum:
                    - auto
                    - fp8
                    type: string
                    default: auto
                  transport:
                    description: The transport that transfers the KV cache from prefill workers to decode workers. `Auto`
                      chooses NIXL wherever it is installed, and TCP otherwise.
                    enum:
                    - Auto
                    - Nixl
                    - Tcp
                    type: string
                    default: Auto
                  requireRdma:
                    description: Whether KV transfers must use RDMA, such as InfiniBand or RoCE. If it is true, a worker never
                      falls back to TCP. It fails at start instead, and names what is missing.
                    type: boolean
                    default: false
                  prefixCaching:
                    description: Whether workers reuse the KV cache of prompt prefixes that they have seen before. Prefix
                      caching lowers the time to first token (TTFT) of prompts that begin alike.
                    type: boolean
                    default: true
                  verifyChecksums:
                    description: Whether the bytes of every KV transfer are verified with a checksum.
                    type: boolean
                    default: false
                x-kubernetes-validations:
                - rule: '!(has(self.requireRdma) && self.requireRdma && self.transport == ''Tcp'')'
                  fieldPath: .requireRdma
                  message: cannot be true when transport is Tcp; use transport Auto or Nixl
                default: {}
              speculation:
                description: Speculative decoding, which generates several tokens in one step.
                type: object
                properties:
                  method:
                    description: Where proposed tokens come from. `Ngram` looks them up in the request's own text, and `Draft`
                      runs `draftModel`. A proposal is kept only if it is the token that the model draws there.
                    enum:
                    - None
                    - Ngram
                    - Draft
                    type: string
                    default: None
                  maxTokens:
                    description: The most tokens that are proposed for a request in one step. A worker proposes fewer, or
                      none, while they do not pay.
                    type: integer
                    maximum: 16
                    minimum: 1
                    default: 4
                  draftModel:
                    description: A smaller model with the same tokenizer, given as `model.name` is. Only `Draft` uses it.
                    type: string
                    minLength: 1
                    maxLength: 1024
                x-kubernetes-validations:
                - rule: '!(has(self.method) && self.method == ''Draft'' && !has(self.draftModel))'
                  fieldPath: .draftModel
                  message: must be set when method is Draft; name a smaller model with the same tokenizer
                default: {}
              routing:
                description: How requests are assigned to workers.
                type: object
                properties:
                  disaggregation:
                    description: When prefill and decode run on separate workers. `Always` sends every prompt to a prefill
                      worker. `Adaptive` lets a decode worker compute a prompt itself when that is cheaper.
                    enum:
                    - Always
                    - Adaptive
                    type: string
                    default: Always
                  maxRetries:
                    description: How many times a request may resume on other workers after its worker is lost or its handoff
                      fails. With 0, such a request fails.
                    type: integer
                    maximum: 100
                    minimum: 0
                    default: 0
                default: {}
              scheduling:
                description: Gang scheduling of each worker's pods, with Kueue, Volcano or Coscheduling.
                type: object
                properties:
                  gang:
                    description: The gang scheduler that starts a worker's pods together or not at all. It must be installed.
                      Each worker is one group, and the coordinators belong to none.
                    enum:
                    - None
                    - Kueue
                    - Volcano
                    - Coscheduling
                    type: string
                    default: None
                  queue:
                    description: Kueue's LocalQueue or Volcano's Queue. If it is unset, it is the one named `default`. It
                      has no effect with the other values of `gang`.
                    type: string
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    maxLength: 63
                default: {}
              roleSwitching:
                description: Whether a running worker moves to the other pool when one pool shrinks as the other grows, or
                  when a pool has lost its last worker. It keeps its process, its weights and its prefix cache. The pools
                  must be equal in all but `replicas` and `rollout`. If they are not, workers are stopped and started instead,
                  and `status.roleSwitching` says why.
                type: boolean
                default: false
              timeouts:
                description: The fleet's timeouts, in seconds. Fractions of a second are allowed.
                type: object
                properties:
                  peerSeconds:
                    description: How long a coordinator, a worker or a rank may send no heartbeat before it counts as lost.
                    type: number
                    maximum: 604800
                    exclusiveMinimum: true
                    default: 3
                    minimum: 0
                  transferSeconds:
                    description: How long a KV transfer may make no progress before it fails.
                    type: number
                    maximum: 604800
                    exclusiveMinimum: true
                    default: 10
                    minimum: 0
                  stallSeconds:
                    description: How long a worker may finish no step before it counts as stalled and is replaced.
                    type: number
                    maximum: 604800
                    exclusiveMinimum: true
                    default: 60
                    minimum: 0
                  replaceSeconds:
                    description: How long a running worker may be lost to every coordinator before it is replaced.
                    type: number
                    maximum: 604800
                    exclusiveMinimum: true
                    default: 30
                    minimum: 0
                  startupSeconds:
                    description: How long a worker may take to download and load the model.
                    type: number
                    maximum: 604800
                    exclusiveMinimum: true
                    default: 1800
                    minimum: 0
                  queueSeconds:
                    description: How long a request may wait in the queue for a worker with capacity.
                    type: number
                    maximum: 604800
                    exclusiveMinimum: true
                    default: 60
                    minimum: 0
                  drainSeconds:
                    description: How long a worker or a coordinator may take to finish its requests after SIGTERM (graceful
                      shutdown). The pods' termination grace period is derived from it.
                    type: number
                    maximum: 604800
                    exclusiveMinimum: true
                    default: 120
                    minimum: 0
                default: {}
              rollout:
                description: The settings that apply to the rolling updates of both pools and of the coordinators.
                type: object
                properties:
                  paused:
                    description: Whether the rolling updates of both pools and of the coordinators are paused. Failed workers
                      are still replaced, and pools can still be scaled.
                    type: boolean
                    default: false
                  progressDeadlineSeconds:
                    description: How long a rollout or a scale-up may go without a worker becoming ready before the `Progressing`
                      condition reports `ProgressDeadlineExceeded`.
                    type: number
                    maximum: 604800
                    exclusiveMinimum: true
                    default: 3600
                    minimum: 0
                  restartedAt:
                    description: Any change of this text replaces every worker and coordinator, in an ordinary rollout. `pdcluster
                      rollout restart` sets it to the time.
                    type: string
                    maxLength: 1024
                    pattern: ^[^ \t\r\n]+$
                default: {}
              autoscaling:
                description: 'Latency targets, for which the operator sizes each pool whose `replicas` is unset. If it is
                  unset, the operator sizes no pool. `autoscaling: {}` turns it on with the defaults.'
                type: object
                properties:
                  mode:
                    description: '`Apply` sizes the pools. `Recommend` only says, in status and Events, what it would do.'
                    enum:
                    - Apply
                    - Recommend
                    type: string
                    default: Apply
                  timeToFirstTokenSeconds:
                    description: The target for a request's time to first token (TTFT), which includes its time in the queue.
                    type: number
                    maximum: 604800
                    exclusiveMinimum: true
                    default: 2
                    minimum: 0
                  interTokenSeconds:
                    description: The target for a request's mean inter-token latency (ITL).
                    type: number
                    maximum: 604800
                    exclusiveMinimum: true
                    default: 0.1
                    minimum: 0
                  attainment:
                    description: The share of requests that should meet both targets, from 0.5 to 0.9999.
                    type: number
                    maximum: 0.9999
                    minimum: 0.5
                    default: 0.95
                  prefill:
                    description: The bounds on the size of the prefill pool.
                    type: object
                    properties:
                      minReplicas:
                        description: The fewest workers. With 0, the pool keeps one worker while there are requests, and goes
                          to zero after `idleSeconds` without any.
                        type: integer
                        maximum: 1000
                        minimum: 0
                        default: 1
                      maxReplicas:
                        description: The most workers.
                        type: integer
                        maximum: 1000
                        minimum: 1
                        default: 8
                    x-kubernetes-validations:
                    - rule: '!has(self.minReplicas) || !has(self.maxReplicas) || self.minReplicas <= self.maxReplicas'
                      fieldPath: .minReplicas
                      message: cannot be more than maxReplicas; lower it or raise maxReplicas
                    default: {}
                  decode:
                    description: The bounds on the size of the decode pool.
                    type: object
                    properties:
                      minReplicas:
                        description: The fewest workers. With 0, the pool keeps one worker while there are requests, and goes
                          to zero after `idleSeconds` without any.
                        type: integer
                        maximum: 1000
                        minimum: 0
                        default: 1
                      maxReplicas:
                        description: The most workers.
                        type: integer
                        maximum: 1000
                        minimum: 1
                        default: 8
                    x-kubernetes-validations:
                    - rule: '!has(self.minReplicas) || !has(self.maxReplicas) || self.minReplicas <= self.maxReplicas'
                      fieldPath: .minReplicas
                      message: cannot be more than maxReplicas; lower it or raise maxReplicas
                    default: {}
                  maxRanks:
                    description: The GPU budget, which is the most ranks that both pools may have together. Pinned pools count
                      towards it. A rollout's extra workers and workers that are draining do not.
                    type: integer
                    maximum: 2147483647
                    minimum: 1
                  scaleDownSeconds:
                    description: How long a worker must have been spare before it is removed.
                    type: number
                    maximum: 604800
                    exclusiveMinimum: true
                    default: 300
                    minimum: 0
                  idleSeconds:
                    description: 'How long there must be no request before a pool with `minReplicas: 0` goes to zero.'
                    type: number
                    maximum: 604800
                    exclusiveMinimum: true
                    default: 900
                    minimum: 0
                  wakeSeconds:
                    description: How long a request waits for a fleet that is at zero to start.
                    type: number
                    maximum: 604800
                    exclusiveMinimum: true
                    default: 600
                    minimum: 0
            required:
            - model
            x-kubernetes-validations:
            - rule: '!has(self.autoscaling) || !has(self.autoscaling.maxRanks) || self.autoscaling.maxRanks >= (has(self.prefill.replicas)
                ? self.prefill.replicas : (self.autoscaling.prefill.minReplicas > 1 ? self.autoscaling.prefill.minReplicas
                : 1)) * self.prefill.tensorParallel * self.prefill.pipelineParallel + (has(self.decode.replicas) ? self.decode.replicas
                : (self.autoscaling.decode.minReplicas > 1 ? self.autoscaling.decode.minReplicas : 1)) * self.decode.tensorParallel
                * self.decode.pipelineParallel'
              fieldPath: .autoscaling.maxRanks
              message: is too small for the smallest fleet, which has each pool's replicas if that is set, and otherwise its
                minReplicas and at least one worker; raise it
            - rule: '!has(self.engine) || self.engine.name != ''Vllm'' || !has(self.model) || !has(self.model.quantize) ||
                self.model.quantize in [''Fp8'']'
              fieldPath: .model.quantize
              message: cannot be honoured when engine.name is Vllm; use Fp8, or a checkpoint that is already quantized
            - rule: '!has(self.engine) || self.engine.name != ''Vllm'' || !has(self.kvCache) || !has(self.kvCache.transport)
                || self.kvCache.transport in [''Auto'', ''Nixl'']'
              fieldPath: .kvCache.transport
              message: cannot be honoured when engine.name is Vllm; it transfers only over NIXL
            - rule: '!has(self.engine) || self.engine.name != ''Vllm'' || !has(self.kvCache) || !has(self.kvCache.requireRdma)
                || self.kvCache.requireRdma in [false]'
              fieldPath: .kvCache.requireRdma
              message: cannot be honoured when engine.name is Vllm; set UCX_TLS in its container instead
            - rule: '!has(self.engine) || self.engine.name != ''Vllm'' || !has(self.kvCache) || !has(self.kvCache.verifyChecksums)
                || self.kvCache.verifyChecksums in [false]'
              fieldPath: .kvCache.verifyChecksums
              message: cannot be honoured when engine.name is Vllm; it has no checksums
            - rule: '!has(self.engine) || self.engine.name != ''Vllm'' || !has(self.speculation) || !has(self.speculation.method)
                || self.speculation.method in [''None'']'
              fieldPath: .speculation.method
              message: cannot be honoured when engine.name is Vllm; give it --speculative-config in engine.args
            - rule: '!has(self.engine) || self.engine.name != ''Vllm'' || !has(self.prefill) || !has(self.prefill.hostCacheTokens)
                || self.prefill.hostCacheTokens in [0]'
              fieldPath: .prefill.hostCacheTokens
              message: cannot be honoured when engine.name is Vllm; leave it at 0
            - rule: '!has(self.engine) || self.engine.name != ''Vllm'' || !has(self.decode) || !has(self.decode.hostCacheTokens)
                || self.decode.hostCacheTokens in [0]'
              fieldPath: .decode.hostCacheTokens
              message: cannot be honoured when engine.name is Vllm; leave it at 0
            - rule: '!has(self.engine) || self.engine.name != ''Vllm'' || !has(self.prefill) || !has(self.prefill.pipelineParallel)
                || self.prefill.pipelineParallel in [1]'
              fieldPath: .prefill.pipelineParallel
              message: cannot be honoured when engine.name is Vllm; its NixlConnector reads from one stage
            - rule: '!has(self.engine) || self.engine.name != ''Vllm'' || !has(self.decode) || !has(self.decode.pipelineParallel)
                || self.decode.pipelineParallel in [1]'
              fieldPath: .decode.pipelineParallel
              message: cannot be honoured when engine.name is Vllm; its NixlConnector reads from one stage
            - rule: '!has(self.engine) || self.engine.name != ''Vllm'' || self.prefill.tensorParallel < 1 || self.decode.tensorParallel
                < 1 || self.prefill.tensorParallel % self.decode.tensorParallel == 0 || self.decode.tensorParallel % self.prefill.tensorParallel
                == 0'
              fieldPath: .decode.tensorParallel
              message: must divide that of prefill, or be a multiple of it, when engine.name is Vllm
          status:
            type: object
            properties:
              observedGeneration:
                description: The generation of the spec that this status describes.
                type: integer
              endpoint:
                description: The base URL of the OpenAI-compatible API.
                type: string
              modelRevision:
                description: The commit that the first worker loaded, and that every later one is told to load.
                type: string
              modelSource:
                description: A hash of the model fields that `modelRevision` belongs to.
                type: string
              engineImages:
                description: The Helm chart's engine image for each device, as it was when this PDCluster was created.
                type: object
                additionalProperties:
                  type: string
              kvTransport:
                description: The KV transport that the workers report, `Nixl` or `Tcp`.
                type: string
              changedAt:
                description: When the work that `Progressing` reports began. It is unset when no work is under way.
                type: string
                format: date-time
              firstAvailableAt:
                description: When the operator first saw that requests could be served.
                type: string
                format: date-time
              history:
                description: What `pdcluster rollout undo` goes back to.
                type: object
                properties:
                  generation:
                    description: The generation of the spec that `current` was taken from.
                    type: integer
                  current:
                    description: The fields of the spec that a rollout applies, as JSON.
                    type: string
                  complete:
                    description: Whether `current` has served, with no pod of an earlier spec left.
                    type: boolean
                  previous:
                    description: The same of the last spec before it that had, or else of the one just before it.
                    type: string
                  previousComplete:
                    description: Whether `previous` had.
                    type: boolean
                  previousModelRevision:
                    description: The commit of the model that `previous` served, which an undo goes back to.
                    type: string
                required:
                - generation
                - current
              prefill:
                description: The status of the prefill pool.
                type: object
                properties:
                  desiredReplicas:
                    description: The number of workers that the spec or the PDPool asks for.
                    type: integer
                  replicas:
                    description: The number of workers that exist, not counting those that are draining or stopping.
                    type: integer
                  readyReplicas:
                    description: The number of workers that take requests.
                    type: integer
                  updatedReplicas:
                    description: The number of workers that run `revision`.
                    type: integer
                  drainingReplicas:
                    description: The number of workers that are draining or stopping.
                    type: integer
                  revision:
                    description: The hash of the spec fields that this pool's workers depend on.
                    type: string
                  device:
                    description: The device that the workers run on, `Cpu` or `Cuda`.
                    type: string
                  image:
                    description: The container image of the workers that run `revision`.
                    type: string
                  inPlace:
                    description: Whether this rollout found no node for an extra worker, and so replaces workers in place.
                    type: boolean
                  stableBlueprint:
                    description: The worker settings of the last revision that rolled out completely. During a rollout, failed
                      workers of that revision are recreated from them.
                    type: string
                  incarnations:
                    description: The number of workers ever created. It keeps incarnations unique even if the clock jumps.
                    type: integer
                  workers:
                    description: The pool's workers. Each is recorded here before its pods are created or deleted.
                    type: array
                    items:
                      type: object
                      properties:
                        name:
                          description: The worker's name. The replacement of a failed worker takes the same name, and a worker
                            that switches roles keeps it.
                          type: string
                        incarnation:
                          description: The id of this run of the worker. It is never reused.
                          type: string
                        revision:
                          description: The hash of the spec that the worker runs.
                          type: string
                        assignment:
                          description: The number of times that the worker has been moved between the pools.
                          type: integer
                        pods:
                          description: The number of pods that the worker spans.
                          type: integer
                        scheduledPods:
                          description: The number of those pods that have a node.
                          type: integer
                        state:
                          description: The worker's stage in its life cycle.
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
                          description: When the worker entered that state. While it is starting, this is when a pod of it
                            was last scheduled.
                          type: string
                          format: date-time
                        fingerprint:
                          description: A hash of the weights, tokenizer and KV format. A prefill worker and a decode worker
                            can pair only if their fingerprints are equal.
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
                          description: What keeps the worker's pods from running.
                          type: object
                          properties:
                            reason:
                              description: The cause as one word, for programs to match.
                              type: string
                            message:
                              description: The cause in plain words.
                              type: string
                            exitCode:
                              description: The exit code of the process that failed.
                              type: integer
                          required:
                          - reason
                          - message
                        failures:
                          description: The number of incarnations in a row that have failed.
                          type: integer
                        lastFailure:
                          description: Why the latest of those incarnations failed.
                          type: object
                          properties:
                            reason:
                              description: The cause as one word, for programs to match.
                              type: string
                            message:
                              description: The cause in plain words.
                              type: string
                            exitCode:
                              description: The exit code of the process that failed.
                              type: integer
                          required:
                          - reason
                          - message
                        retryAt:
                          description: When a failed worker will be started again. It is unset if only a change of the spec
                            can help.
                          type: string
                          format: date-time
                      required:
                      - name
                      - incarnation
                      - revision
                      - state
                      - since
              decode:
                description: The status of the decode pool.
                type: object
                properties:
                  desiredReplicas:
                    description: The number of workers that the spec or the PDPool asks for.
                    type: integer
                  replicas:
                    description: The number of workers that exist, not counting those that are draining or stopping.
                    type: integer
                  readyReplicas:
                    description: The number of workers that take requests.
                    type: integer
                  updatedReplicas:
                    description: The number of workers that run `revision`.
                    type: integer
                  drainingReplicas:
                    description: The number of workers that are draining or stopping.
                    type: integer
                  revision:
                    description: The hash of the spec fields that this pool's workers depend on.
                    type: string
                  device:
                    description: The device that the workers run on, `Cpu` or `Cuda`.
                    type: string
                  image:
                    description: The container image of the workers that run `revision`.
                    type: string
                  inPlace:
                    description: Whether this rollout found no node for an extra worker, and so replaces workers in place.
                    type: boolean
                  stableBlueprint:
                    description: The worker settings of the last revision that rolled out completely. During a rollout, failed
                      workers of that revision are recreated from them.
                    type: string
                  incarnations:
                    description: The number of workers ever created. It keeps incarnations unique even if the clock jumps.
                    type: integer
                  workers:
                    description: The pool's workers. Each is recorded here before its pods are created or deleted.
                    type: array
                    items:
                      type: object
                      properties:
                        name:
                          description: The worker's name. The replacement of a failed worker takes the same name, and a worker
                            that switches roles keeps it.
                          type: string
                        incarnation:
                          description: The id of this run of the worker. It is never reused.
                          type: string
                        revision:
                          description: The hash of the spec that the worker runs.
                          type: string
                        assignment:
                          description: The number of times that the worker has been moved between the pools.
                          type: integer
                        pods:
                          description: The number of pods that the worker spans.
                          type: integer
                        scheduledPods:
                          description: The number of those pods that have a node.
                          type: integer
                        state:
                          description: The worker's stage in its life cycle.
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
                          description: When the worker entered that state. While it is starting, this is when a pod of it
                            was last scheduled.
                          type: string
                          format: date-time
                        fingerprint:
                          description: A hash of the weights, tokenizer and KV format. A prefill worker and a decode worker
                            can pair only if their fingerprints are equal.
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
                          description: What keeps the worker's pods from running.
                          type: object
                          properties:
                            reason:
                              description: The cause as one word, for programs to match.
                              type: string
                            message:
                              description: The cause in plain words.
                              type: string
                            exitCode:
                              description: The exit code of the process that failed.
                              type: integer
                          required:
                          - reason
                          - message
                        failures:
                          description: The number of incarnations in a row that have failed.
                          type: integer
                        lastFailure:
                          description: Why the latest of those incarnations failed.
                          type: object
                          properties:
                            reason:
                              description: The cause as one word, for programs to match.
                              type: string
                            message:
                              description: The cause in plain words.
                              type: string
                            exitCode:
                              description: The exit code of the process that failed.
                              type: integer
                          required:
                          - reason
                          - message
                        retryAt:
                          description: When a failed worker will be started again. It is unset if only a change of the spec
                            can help.
                          type: string
                          format: date-time
                      required:
                      - name
                      - incarnation
                      - revision
                      - state
                      - since
              autoscaling:
                description: What the autoscaler decided, and why. It is unset if `spec.autoscaling` is.
                type: object
                properties:
                  prefill:
                    description: The decision for the prefill pool.
                    type: object
                    properties:
                      desiredReplicas:
                        description: The size that the autoscaler chose for the pool. In the mode `Recommend` it is not applied.
                        type: integer
                      cause:
                        description: What decided the size, as one word for programs to match. docs/autoscaling.md lists them.
                        type: string
                      reason:
                        description: Why, in one sentence with its figures.
                        type: string
                      busyWorkers:
                        description: How many workers the offered load would keep fully busy. It is unset without figures.
                        type: number
                      startupSeconds:
                        description: How long the pool's workers have lately taken to start, which is how far it looks ahead.
                        type: integer
                    required:
                    - desiredReplicas
                    - cause
                    - reason
                  decode:
                    description: The decision for the decode pool.
                    type: object
                    properties:
                      desiredReplicas:
                        description: The size that the autoscaler chose for the pool. In the mode `Recommend` it is not applied.
                        type: integer
                      cause:
                        description: What decided the size, as one word for programs to match. docs/autoscaling.md lists them.
                        type: string
                      reason:
                        description: Why, in one sentence with its figures.
                        type: string
                      busyWorkers:
                        description: How many workers the offered load would keep fully busy. It is unset without figures.
                        type: number
                      startupSeconds:
                        description: How long the pool's workers have lately taken to start, which is how far it looks ahead.
                        type: integer
                    required:
                    - desiredReplicas
                    - cause
                    - reason
                  attainment:
                    description: The share of the requests of the last two minutes that met both targets. Refused and failed
                      requests count as misses. It is unset if there were no requests.
                    type: number
                  asleep:
                    description: Whether the pools are at their `minReplicas` because there was no request for `idleSeconds`.
                    type: boolean
                required:
                - prefill
                - decode
              roleSwitching:
                description: Whether workers can switch roles. It is unset unless `spec.roleSwitching` is true.
                type: object
                properties:
                  possible:
                    description: Whether a change of the pools' sizes would now move workers between them.
                    type: boolean
                  reason:
                    description: 'The cause as one word: `PoolsMatch`, `PoolsDiffer`, `RollingOut` or `NotSupported`.'
                    type: string
                  message:
                    description: The cause in plain words.
                    type: string
                required:
                - possible
                - reason
                - message
              conditions:
                description: The conditions `Available`, `Ready`, `Progressing` and `Degraded`.
                type: array
                items:
                  type: object
                  properties:
                    type:
                      description: '`Available` means that requests can be served. `Ready` means that everything is as specified.
                        `Progressing` means that a rollout or scaling is under way. `Degraded` means that something is failing,
                        or that a worker has a warning.'
                      enum:
                      - Available
                      - Ready
                      - Progressing
                      - Degraded
                      type: string
                    status:
                      description: Whether the condition holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: The cause as one word, for programs to match.
                      type: string
                    message:
                      description: The cause in plain words.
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
