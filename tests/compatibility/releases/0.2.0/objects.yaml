object:
  apiVersion: pdcluster.dev/v1alpha1
  kind: PDCluster
  metadata:
    name: chat
    namespace: models
    labels:
      team: search
  spec:
    model:
      name: Qwen/Qwen3-32B
      revision: main
      servedNames:
      - chat
      - qwen
      dtype: bfloat16
      maxContextTokens: 8192
      chatTemplate: '{{ messages[-1].content }}'
      toolFormat: Hermes
      reasoningFormat: Think
      tokenSecretRef:
        name: hub
        key: token
      cacheClaimName: downloads
    image: registry.example.com/engine:1
    imagePullSecrets:
    - name: pull
    scheduling:
      gang: Volcano
      queue: inference
    prefill:
      replicas: 2
      tensorParallel: 4
      pipelineParallel: 2
      podsPerReplica: 2
      workerTopologyKey: example.com/rack
      device: Cuda
      gpuResourceName: example.com/gpu
      kvCacheTokens: 65536
      hostCacheTokens: 131072
      maxBatchTokens: 4096
      maxBatchRequests: 32
      rollout:
        maxSurge: 25%
        maxUnavailable: 1
      resources:
        requests:
          cpu: 500m
          memory: 16Gi
        limits:
          cpu: 8
        claims:
        - name: nic
          request: rdma
      template:
        metadata:
          annotations:
            team: search
        spec:
          containers:
          - name: engine
            env:
            - name: NCCL_DEBUG
              value: WARN
    decode:
      replicas: 1
      tensorParallel: 2
      pipelineParallel: 2
      podsPerReplica: 2
      workerTopologyKey: example.com/rack
      device: Cuda
      gpuResourceName: example.com/gpu
      kvCacheTokens: 65536
      hostCacheTokens: 131072
      maxBatchTokens: 4096
      maxBatchRequests: 32
      rollout:
        maxSurge: 25%
        maxUnavailable: 1
      resources:
        requests:
          cpu: 500m
          memory: 16Gi
        limits:
          cpu: 8
        claims:
        - name: nic
          request: rdma
      template:
        metadata:
          annotations:
            team: search
        spec:
          containers:
          - name: engine
            env:
            - name: NCCL_DEBUG
              value: WARN
    coordinator:
      replicas: 3
      apiKeySecretRef:
        name: api
        key: key
      tenantsSecretRef:
        name: tenants
        key: tenants.yaml
      tlsSecretRef:
        name: api-tls
      keepAliveSeconds: 90
      allowedOrigins:
      - https://chat.example.com
      maxQueuedRequests: 512
      resources:
        requests:
          cpu: 500m
          memory: 16Gi
        limits:
          cpu: 8
        claims:
        - name: nic
          request: rdma
      template:
        metadata:
          annotations:
            team: search
        spec:
          containers:
          - name: engine
            env:
            - name: NCCL_DEBUG
              value: WARN
    kvCache:
      blockSize: 32
      dtype: fp8
      transport: Nixl
      requireRdma: true
      prefixCaching: false
      verifyChecksums: true
    routing:
      disaggregation: Adaptive
      maxRetries: 2
    timeouts:
      peerSeconds: 2.5
      transferSeconds: 20
      stallSeconds: 90
      replaceSeconds: 45
      startupSeconds: 900
      queueSeconds: 30
      drainSeconds: 300
    rollout:
      paused: true
      progressDeadlineSeconds: 1200
secret:
  metadata:
    name: chat-link
  data:
    secret: YW4gZXhhbXBsZQ==
hashes:
  prefill: 84721e
  decode: 77eb5d
  coordinator: dffc34
  key: 95198cd0
  model: 7f293cba
---
object:
  apiVersion: pdcluster.dev/v1alpha1
  kind: PDCluster
  metadata:
    name: least
  spec:
    model:
      name: HuggingFaceTB/SmolLM2-135M-Instruct
secret:
  metadata:
    name: chat-link
  data:
    secret: YW4gZXhhbXBsZQ==
hashes:
  prefill: ff3b83
  decode: e14f19
  coordinator: 3da309
  key: 95198cd0
  model: e0c863bb
---
object:
  apiVersion: pdcluster.dev/v1alpha1
  kind: PDCluster
  metadata:
    name: air-gapped
  spec:
    model:
      name: llama-3.3-70b
      volume:
        persistentVolumeClaim:
          claimName: models
          readOnly: true
secret:
  metadata:
    name: chat-link
  data:
    secret: YW4gZXhhbXBsZQ==
hashes:
  prefill: df7ac8
  decode: f07511
  coordinator: 3da309
  key: 95198cd0
  model: b852410f
---
object:
  apiVersion: pdcluster.dev/v1alpha1
  kind: PDCluster
  metadata:
    name: autoscaled
  spec:
    model:
      name: Qwen/Qwen3-8B
      quantize: Int4
      configOverrides:
        rope_scaling:
          rope_type: yarn
          factor: 4.0
    speculation:
      method: Draft
      draftModel: Qwen/Qwen3-0.6B
      maxTokens: 6
    coordinator:
      requestLog: true
      otlpEndpoint: http://collector:4318
    rollout:
      restartedAt: '2027-01-01T00:00:00Z'
    roleSwitching: true
    autoscaling:
      mode: Recommend
      timeToFirstTokenSeconds: 1.5
      interTokenSeconds: 0.05
      attainment: 0.99
      prefill:
        minReplicas: 0
        maxReplicas: 6
      decode:
        minReplicas: 2
        maxReplicas: 10
      maxRanks: 12
      scaleDownSeconds: 120
      idleSeconds: 1800
      wakeSeconds: 300
secret:
  metadata:
    name: chat-link
  data:
    secret: YW4gZXhhbXBsZQ==
hashes:
  prefill: a3d8ba
  decode: f0a13f
  coordinator: 9d3a25
  key: 95198cd0
  model: 7145d7f7
---
object:
  apiVersion: pdcluster.dev/v1alpha1
  kind: PDCluster
  metadata:
    name: on-vllm
  spec:
    model:
      name: openai-community/gpt2
    engine:
      name: Vllm
      image: registry.example.com/vllm:1
      args:
      - --enforce-eager
secret:
  metadata:
    name: chat-link
  data:
    secret: YW4gZXhhbXBsZQ==
hashes:
  prefill: 747ffa
  decode: 525bd6
  coordinator: 3da309
  key: 95198cd0
  model: 0c27a053
---
object:
  apiVersion: pdcluster.dev/v1alpha1
  kind: PDCluster
  metadata:
    name: qwen
  spec:
    model:
      name: Qwen/Qwen3-8B
      maxContextTokens: 16384
    prefill:
      device: Cuda
      resources:
        requests:
          cpu: 4
          memory: 24Gi
    decode:
      device: Cuda
      resources:
        requests:
          cpu: 4
          memory: 24Gi
    roleSwitching: true
    autoscaling:
      timeToFirstTokenSeconds: 2
      interTokenSeconds: 0.05
      prefill:
        minReplicas: 0
      decode:
        minReplicas: 0
      maxRanks: 8
secret:
  metadata:
    name: chat-link
  data:
    secret: YW4gZXhhbXBsZQ==
hashes:
  prefill: d5860a
  decode: 62df0d
  coordinator: 69f969
  key: 95198cd0
  model: 7145d7f7
---
object:
  apiVersion: pdcluster.dev/v1alpha1
  kind: PDCluster
  metadata:
    name: qwen
  spec:
    model:
      name: Qwen/Qwen3-8B
      maxContextTokens: 16384
    prefill:
      device: Cuda
      resources:
        requests:
          cpu: 4
          memory: 24Gi
    decode:
      device: Cuda
      resources:
        requests:
          cpu: 4
          memory: 24Gi
    routing:
      maxRetries: 1
secret:
  metadata:
    name: chat-link
  data:
    secret: YW4gZXhhbXBsZQ==
hashes:
  prefill: d5860a
  decode: 62df0d
  coordinator: 3fce02
  key: 95198cd0
  model: 7145d7f7
---
object:
  apiVersion: pdcluster.dev/v1alpha1
  kind: PDCluster
  metadata:
    name: llama
  spec:
    model:
      name: meta-llama/Llama-3.3-70B-Instruct
      servedNames:
      - llama-70b
      maxContextTokens: 32768
      tokenSecretRef:
        name: hugging-face
        key: token
      cacheClaimName: models
    prefill:
      replicas: 3
      tensorParallel: 4
      device: Cuda
      rollout:
        maxSurge: 0
        maxUnavailable: 1
      resources:
        requests:
          cpu: 32
          memory: 256Gi
        limits:
          rdma/ib: 1
    decode:
      replicas: 1
      tensorParallel: 4
      pipelineParallel: 2
      podsPerReplica: 2
      workerTopologyKey: topology.kubernetes.io/zone
      device: Cuda
      hostCacheTokens: 262144
      resources:
        requests:
          cpu: 32
          memory: 256Gi
        limits:
          rdma/ib: 1
    kvCache:
      requireRdma: true
    routing:
      maxRetries: 2
    timeouts:
      startupSeconds: 3600
secret:
  metadata:
    name: chat-link
  data:
    secret: YW4gZXhhbXBsZQ==
hashes:
  prefill: dae89d
  decode: 61a0d7
  coordinator: 2c28fe
  key: 95198cd0
  model: b219abff
---
object:
  apiVersion: pdcluster.dev/v1alpha1
  kind: PDCluster
  metadata:
    name: chat
  spec:
    model:
      name: HuggingFaceTB/SmolLM2-135M-Instruct
    prefill:
      replicas: 1
    decode:
      replicas: 1
secret:
  metadata:
    name: chat-link
  data:
    secret: YW4gZXhhbXBsZQ==
hashes:
  prefill: ff3b83
  decode: e14f19
  coordinator: 3da309
  key: 95198cd0
  model: e0c863bb
---
object:
  apiVersion: pdcluster.dev/v1alpha1
  kind: PDCluster
  metadata:
    name: chat
    namespace: models
    labels:
      team: search
  spec:
    model:
      name: crashes
      revision: main
      servedNames:
      - chat
      - qwen
      dtype: bfloat16
      maxContextTokens: 8192
      configOverrides: {}
      chatTemplate: '{{ messages[-1].content }}'
      toolFormat: Hermes
      reasoningFormat: Think
      tokenSecretRef:
        name: hub
        key: token
      cacheClaimName: downloads
    engine:
      name: Native
      args: []
    image: registry.example.com/engine:1
    imagePullSecrets:
    - name: pull
    prefill:
      replicas: 2
      tensorParallel: 4
      pipelineParallel: 2
      podsPerReplica: 2
      workerTopologyKey: example.com/rack
      device: Cuda
      gpuResourceName: example.com/gpu
      kvCacheTokens: 65536
      hostCacheTokens: 131072
      maxBatchTokens: 4096
      maxBatchRequests: 32
      rollout:
        maxSurge: 25%
        maxUnavailable: 1
      resources:
        requests:
          cpu: 500m
          memory: 16Gi
        limits:
          cpu: 8
        claims:
        - name: nic
          request: rdma
      template:
        metadata:
          annotations:
            team: search
        spec:
          containers:
          - name: engine
            env:
            - name: NCCL_DEBUG
              value: WARN
    decode:
      replicas: 1
      tensorParallel: 2
      pipelineParallel: 2
      podsPerReplica: 2
      workerTopologyKey: example.com/rack
      device: Cuda
      gpuResourceName: example.com/gpu
      kvCacheTokens: 65536
      hostCacheTokens: 131072
      maxBatchTokens: 4096
      maxBatchRequests: 32
      rollout:
        maxSurge: 25%
        maxUnavailable: 1
      resources:
        requests:
          cpu: 500m
          memory: 16Gi
        limits:
          cpu: 8
        claims:
        - name: nic
          request: rdma
      template:
        metadata:
          annotations:
            team: search
        spec:
          containers:
          - name: engine
            env:
            - name: NCCL_DEBUG
              value: WARN
    coordinator:
      replicas: 3
      apiKeySecretRef:
        name: api
        key: key
      tenantsSecretRef:
        name: tenants
        key: tenants.yaml
      tlsSecretRef:
        name: api-tls
      keepAliveSeconds: 90.0
      allowedOrigins:
      - https://chat.example.com
      maxQueuedRequests: 512
      requestLog: false
      resources:
        requests:
          cpu: 500m
          memory: 16Gi
        limits:
          cpu: 8
        claims:
        - name: nic
          request: rdma
      template:
        metadata:
          annotations:
            team: search
        spec:
          containers:
          - name: engine
            env:
            - name: NCCL_DEBUG
              value: WARN
    kvCache:
      blockSize: 32
      dtype: fp8
      transport: Nixl
      requireRdma: true
      prefixCaching: false
      verifyChecksums: true
    speculation:
      method: None
      maxTokens: 4
    routing:
      disaggregation: Adaptive
      maxRetries: 2
    scheduling:
      gang: Volcano
      queue: inference
    roleSwitching: false
    timeouts:
      peerSeconds: 2.5
      transferSeconds: 20.0
      stallSeconds: 90.0
      replaceSeconds: 45.0
      startupSeconds: 900.0
      queueSeconds: 30.0
      drainSeconds: 300.0
    rollout:
      paused: false
      progressDeadlineSeconds: 3600.0
  status:
    observedGeneration: 2
    modelSource: a0cd9785
    engineImages:
      Cpu: engine:1-cpu
      Cuda: engine:1-cuda
    kvTransport: Nixl
    changedAt: '2023-11-14T22:13:27.000Z'
    firstAvailableAt: '2023-11-14T22:13:26.000Z'
    history:
      generation: 2
      current: '{"coordinator": {"allowedOrigins": ["https://chat.example.com"], "apiKeySecretRef":
        {"key": "key", "name": "api"}, "keepAliveSeconds": 90.0, "maxQueuedRequests":
        512, "resources": {"claims": [{"name": "nic", "request": "rdma"}], "limits":
        {"cpu": 8}, "requests": {"cpu": "500m", "memory": "16Gi"}}, "template": {"metadata":
        {"annotations": {"team": "search"}}, "spec": {"containers": [{"env": [{"name":
        "NCCL_DEBUG", "value": "WARN"}], "name": "engine"}]}}, "tenantsSecretRef":
        {"key": "tenants.yaml", "name": "tenants"}, "tlsSecretRef": {"name": "api-tls"}},
        "decode": {"device": "Cuda", "gpuResourceName": "example.com/gpu", "hostCacheTokens":
        131072, "kvCacheTokens": 65536, "maxBatchRequests": 32, "maxBatchTokens":
        4096, "pipelineParallel": 2, "podsPerReplica": 2, "resources": {"claims":
        [{"name": "nic", "request": "rdma"}], "limits": {"cpu": 8}, "requests": {"cpu":
        "500m", "memory": "16Gi"}}, "template": {"metadata": {"annotations": {"team":
        "search"}}, "spec": {"containers": [{"env": [{"name": "NCCL_DEBUG", "value":
        "WARN"}], "name": "engine"}]}}, "tensorParallel": 2, "workerTopologyKey":
        "example.com/rack"}, "image": "registry.example.com/engine:1", "imagePullSecrets":
        [{"name": "pull"}], "kvCache": {"blockSize": 32, "dtype": "fp8", "prefixCaching":
        false, "requireRdma": true, "transport": "Nixl", "verifyChecksums": true},
        "model": {"cacheClaimName": "downloads", "chatTemplate": "{{ messages[-1].content
        }}", "dtype": "bfloat16", "maxContextTokens": 8192, "name": "crashes", "reasoningFormat":
        "Think", "revision": "main", "servedNames": ["chat", "qwen"], "tokenSecretRef":
        {"key": "token", "name": "hub"}, "toolFormat": "Hermes"}, "prefill": {"device":
        "Cuda", "gpuResourceName": "example.com/gpu", "hostCacheTokens": 131072, "kvCacheTokens":
        65536, "maxBatchRequests": 32, "maxBatchTokens": 4096, "pipelineParallel":
        2, "podsPerReplica": 2, "resources": {"claims": [{"name": "nic", "request":
        "rdma"}], "limits": {"cpu": 8}, "requests": {"cpu": "500m", "memory": "16Gi"}},
        "template": {"metadata": {"annotations": {"team": "search"}}, "spec": {"containers":
        [{"env": [{"name": "NCCL_DEBUG", "value": "WARN"}], "name": "engine"}]}},
        "tensorParallel": 4, "workerTopologyKey": "example.com/rack"}, "routing":
        {"disaggregation": "Adaptive", "maxRetries": 2}, "scheduling": {"gang": "Volcano",
        "queue": "inference"}, "timeouts": {"drainSeconds": 300.0, "peerSeconds":
        2.5, "queueSeconds": 30.0, "replaceSeconds": 45.0, "stallSeconds": 90.0, "startupSeconds":
        900.0, "transferSeconds": 20.0}}'
      complete: false
      previous: '{"coordinator": {"allowedOrigins": ["https://chat.example.com"],
        "apiKeySecretRef": {"key": "key", "name": "api"}, "keepAliveSeconds": 90.0,
        "maxQueuedRequests": 512, "resources": {"claims": [{"name": "nic", "request":
        "rdma"}], "limits": {"cpu": 8}, "requests": {"cpu": "500m", "memory": "16Gi"}},
        "template": {"metadata": {"annotations": {"team": "search"}}, "spec": {"containers":
        [{"env": [{"name": "NCCL_DEBUG", "value": "WARN"}], "name": "engine"}]}},
        "tenantsSecretRef": {"key": "tenants.yaml", "name": "tenants"}, "tlsSecretRef":
        {"name": "api-tls"}}, "decode": {"device": "Cuda", "gpuResourceName": "example.com/gpu",
        "hostCacheTokens": 131072, "kvCacheTokens": 65536, "maxBatchRequests": 32,
        "maxBatchTokens": 4096, "pipelineParallel": 2, "podsPerReplica": 2, "resources":
        {"claims": [{"name": "nic", "request": "rdma"}], "limits": {"cpu": 8}, "requests":
        {"cpu": "500m", "memory": "16Gi"}}, "template": {"metadata": {"annotations":
        {"team": "search"}}, "spec": {"containers": [{"env": [{"name": "NCCL_DEBUG",
        "value": "WARN"}], "name": "engine"}]}}, "tensorParallel": 2, "workerTopologyKey":
        "example.com/rack"}, "image": "registry.example.com/engine:1", "imagePullSecrets":
        [{"name": "pull"}], "kvCache": {"blockSize": 32, "dtype": "fp8", "prefixCaching":
        false, "requireRdma": true, "transport": "Nixl", "verifyChecksums": true},
        "model": {"cacheClaimName": "downloads", "chatTemplate": "{{ messages[-1].content
        }}", "dtype": "bfloat16", "maxContextTokens": 8192, "name": "Qwen/Qwen3-32B",
        "reasoningFormat": "Think", "revision": "main", "servedNames": ["chat", "qwen"],
        "tokenSecretRef": {"key": "token", "name": "hub"}, "toolFormat": "Hermes"},
        "prefill": {"device": "Cuda", "gpuResourceName": "example.com/gpu", "hostCacheTokens":
        131072, "kvCacheTokens": 65536, "maxBatchRequests": 32, "maxBatchTokens":
        4096, "pipelineParallel": 2, "podsPerReplica": 2, "resources": {"claims":
        [{"name": "nic", "request": "rdma"}], "limits": {"cpu": 8}, "requests": {"cpu":
        "500m", "memory": "16Gi"}}, "template": {"metadata": {"annotations": {"team":
        "search"}}, "spec": {"containers": [{"env": [{"name": "NCCL_DEBUG", "value":
        "WARN"}], "name": "engine"}]}}, "tensorParallel": 4, "workerTopologyKey":
        "example.com/rack"}, "routing": {"disaggregation": "Adaptive", "maxRetries":
        2}, "scheduling": {"gang": "Volcano", "queue": "inference"}, "timeouts": {"drainSeconds":
        300.0, "peerSeconds": 2.5, "queueSeconds": 30.0, "replaceSeconds": 45.0, "stallSeconds":
        90.0, "startupSeconds": 900.0, "transferSeconds": 20.0}}'
      previousComplete: true
    prefill:
      desiredReplicas: 2
      replicas: 3
      readyReplicas: 1
      updatedReplicas: 2
      drainingReplicas: 0
      revision: 7ba236
      device: Cuda
      image: registry.example.com/engine:1
      inPlace: false
      stableBlueprint: '{"chosenImage": "registry.example.com/engine:1", "imagePullSecrets":
        [{"name": "pull"}], "kvCache": {"blockSize": 32, "dtype": "fp8", "prefixCaching":
        false, "requireRdma": true, "transport": "Nixl", "verifyChecksums": true},
        "model": {"cacheClaimName": "downloads", "dtype": "bfloat16", "maxContextTokens":
        8192, "name": "Qwen/Qwen3-32B", "revision": "main", "servedNames": ["chat",
        "qwen"], "tokenSecretRef": {"key": "token", "name": "hub"}}, "pinnedImage":
        "engine:1-cuda", "pinnedModelRevision": "commit-1", "pool": {"device": "Cuda",
        "gpuResourceName": "example.com/gpu", "hostCacheTokens": 131072, "kvCacheTokens":
        65536, "maxBatchRequests": 32, "maxBatchTokens": 4096, "pipelineParallel":
        2, "podsPerReplica": 2, "resources": {"claims": [{"name": "nic", "request":
        "rdma"}], "limits": {"cpu": 8}, "requests": {"cpu": "500m", "memory": "16Gi"}},
        "template": {"metadata": {"annotations": {"team": "search"}}, "spec": {"containers":
        [{"env": [{"name": "NCCL_DEBUG", "value": "WARN"}], "name": "engine"}]}},
        "tensorParallel": 4, "workerTopologyKey": "example.com/rack"}, "role": "prefill",
        "scheduling": {"gang": "Volcano", "queue": "inference"}, "timeouts": {"drainSeconds":
        300.0, "peerSeconds": 2.5, "queueSeconds": 30.0, "replaceSeconds": 45.0, "stallSeconds":
        90.0, "startupSeconds": 900.0, "transferSeconds": 20.0}}'
      incarnations: 4
      workers:
      - name: chat-prefill-1
        incarnation: 3b900f3a
        revision: 84721e
        assignment: 0
        pods: 2
        scheduledPods: 2
        state: Ready
        since: '2023-11-14T22:13:26.000Z'
        fingerprint: Qwen/Qwen3-32B/commit-1/bfloat16/32
        warnings: []
        failures: 0
      - name: chat-prefill-2
        incarnation: 7f3aef6b
        revision: 7ba236
        assignment: 0
        pods: 2
        scheduledPods: 2
        state: Failed
        since: '2023-11-14T22:13:30.000Z'
        warnings: []
        failures: 1
        lastFailure:
          reason: ModelLoadFailed
          message: no such model
          exitCode: 1
        retryAt: '2023-11-14T22:13:32.000Z'
      - name: chat-prefill-0
        incarnation: b2181179
        revision: 7ba236
        assignment: 0
        pods: 2
        scheduledPods: 0
        state: Creating
        since: '2023-11-14T22:13:30.000Z'
        warnings: []
        failures: 0
    decode:
      desiredReplicas: 1
      replicas: 1
      readyReplicas: 0
      updatedReplicas: 1
      drainingReplicas: 0
      revision: c19c02
      device: Cuda
      image: registry.example.com/engine:1
      inPlace: false
      stableBlueprint: '{"chosenImage": "registry.example.com/engine:1", "imagePullSecrets":
        [{"name": "pull"}], "kvCache": {"blockSize": 32, "dtype": "fp8", "prefixCaching":
        false, "requireRdma": true, "transport": "Nixl", "verifyChecksums": true},
        "model": {"cacheClaimName": "downloads", "dtype": "bfloat16", "maxContextTokens":
        8192, "name": "Qwen/Qwen3-32B", "revision": "main", "servedNames": ["chat",
        "qwen"], "tokenSecretRef": {"key": "token", "name": "hub"}}, "pinnedImage":
        "engine:1-cuda", "pinnedModelRevision": "commit-1", "pool": {"device": "Cuda",
        "gpuResourceName": "example.com/gpu", "hostCacheTokens": 131072, "kvCacheTokens":
        65536, "maxBatchRequests": 32, "maxBatchTokens": 4096, "pipelineParallel":
        2, "podsPerReplica": 2, "resources": {"claims": [{"name": "nic", "request":
        "rdma"}], "limits": {"cpu": 8}, "requests": {"cpu": "500m", "memory": "16Gi"}},
        "template": {"metadata": {"annotations": {"team": "search"}}, "spec": {"containers":
        [{"env": [{"name": "NCCL_DEBUG", "value": "WARN"}], "name": "engine"}]}},
        "tensorParallel": 2, "workerTopologyKey": "example.com/rack"}, "role": "decode",
        "scheduling": {"gang": "Volcano", "queue": "inference"}, "timeouts": {"drainSeconds":
        300.0, "peerSeconds": 2.5, "queueSeconds": 30.0, "replaceSeconds": 45.0, "stallSeconds":
        90.0, "startupSeconds": 900.0, "transferSeconds": 20.0}}'
      incarnations: 2
      workers:
      - name: chat-decode-1
        incarnation: 4a8bcd8f
        revision: c19c02
        assignment: 0
        pods: 2
        scheduledPods: 2
        state: Failed
        since: '2023-11-14T22:13:30.000Z'
        warnings: []
        failures: 1
        lastFailure:
          reason: ModelLoadFailed
          message: no such model
          exitCode: 1
        retryAt: '2023-11-14T22:13:32.000Z'
    conditions:
    - type: Available
      status: 'False'
      reason: ModelLoadFailed
      message: 'chat-prefill-2: no such model (exit code 1, failure 1 in a row)'
      lastTransitionTime: '2023-11-14T22:13:27.000Z'
      observedGeneration: 2
    - type: Ready
      status: 'False'
      reason: ModelLoadFailed
      message: 'chat-prefill-2: no such model (exit code 1, failure 1 in a row)'
      lastTransitionTime: '2023-11-14T22:13:27.000Z'
      observedGeneration: 2
    - type: Progressing
      status: 'True'
      reason: RollingOut
      message: '0 of 2 prefill workers updated and ready; chat-prefill-2: no such
        model (exit code 1, failure 1 in a row)'
      lastTransitionTime: '2023-11-14T22:13:27.000Z'
      observedGeneration: 2
    - type: Degraded
      status: 'True'
      reason: ModelLoadFailed
      message: 'chat-prefill-2: no such model (exit code 1, failure 1 in a row)'
      lastTransitionTime: '2023-11-14T22:13:30.000Z'
      observedGeneration: 2
secret:
  metadata:
    name: chat-link
  data:
    secret: YW4gZXhhbXBsZQ==
hashes:
  prefill: 7ba236
  decode: c19c02
  stable prefill: 84721e
  stable decode: 77eb5d
  coordinator: dffc34
  key: 95198cd0
  model: a0cd9785
---
object:
  apiVersion: pdcluster.dev/v1alpha1
  kind: PDPool
  metadata:
    name: chat-decode
  spec:
    replicas: 3
  status:
    replicas: 1
    readyReplicas: 0
    selector: pdcluster.dev/cluster=chat,pdcluster.dev/role=decode,pdcluster.dev/pod-index=0
    pinned: true
