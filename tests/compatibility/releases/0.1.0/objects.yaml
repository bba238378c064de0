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
      tokenSecretRef:
        name: hub
        key: token
      cacheClaimName: downloads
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
  prefill: b1e1e3
  decode: a15a82
  coordinator: f6a94a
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
      tokenSecretRef:
        name: hub
        key: token
      cacheClaimName: downloads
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
      transport: Nixl
      requireRdma: true
      prefixCaching: false
      verifyChecksums: true
    routing:
      disaggregation: Adaptive
      maxRetries: 2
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
    prefill:
      desiredReplicas: 2
      replicas: 3
      readyReplicas: 1
      updatedReplicas: 2
      drainingReplicas: 0
      revision: 130bee
      device: Cuda
      image: registry.example.com/engine:1
      inPlace: false
      stableBlueprint: '{"chosenImage": "registry.example.com/engine:1", "imagePullSecrets":
        [{"name": "pull"}], "kvCache": {"blockSize": 32, "prefixCaching": false, "requireRdma":
        true, "transport": "Nixl", "verifyChecksums": true}, "model": {"cacheClaimName":
        "downloads", "dtype": "bfloat16", "maxContextTokens": 8192, "name": "Qwen/Qwen3-32B",
        "revision": "main", "servedNames": ["chat", "qwen"], "tokenSecretRef": {"key":
        "token", "name": "hub"}}, "pinnedImage": "engine:1-cuda", "pinnedModelRevision":
        "commit-1", "pool": {"device": "Cuda", "gpuResourceName": "example.com/gpu",
        "hostCacheTokens": 131072, "kvCacheTokens": 65536, "maxBatchRequests": 32,
        "maxBatchTokens": 4096, "pipelineParallel": 2, "podsPerReplica": 2, "resources":
        {"claims": [{"name": "nic", "request": "rdma"}], "limits": {"cpu": 8}, "requests":
        {"cpu": "500m", "memory": "16Gi"}}, "template": {"metadata": {"annotations":
        {"team": "search"}}, "spec": {"containers": [{"env": [{"name": "NCCL_DEBUG",
        "value": "WARN"}], "name": "engine"}]}}, "tensorParallel": 4, "workerTopologyKey":
        "example.com/rack"}, "role": "prefill", "timeouts": {"drainSeconds": 300.0,
        "peerSeconds": 2.5, "queueSeconds": 30.0, "replaceSeconds": 45.0, "stallSeconds":
        90.0, "startupSeconds": 900.0, "transferSeconds": 20.0}}'
      incarnations: 4
      workers:
      - name: chat-prefill-1
        incarnation: 3b900f3a
        revision: b1e1e3
        pods: 2
        scheduledPods: 2
        state: Ready
        since: '2023-11-14T22:13:26.000Z'
        fingerprint: Qwen/Qwen3-32B/commit-1/bfloat16/32
        failures: 0
      - name: chat-prefill-2
        incarnation: 7f3aef6b
        revision: 130bee
        pods: 2
        scheduledPods: 2
        state: Failed
        since: '2023-11-14T22:13:30.000Z'
        failures: 1
        lastFailure:
          reason: ModelLoadFailed
          message: no such model
          exitCode: 1
        retryAt: '2023-11-14T22:13:32.000Z'
      - name: chat-prefill-0
        incarnation: b2181179
        revision: 130bee
        pods: 2
        scheduledPods: 0
        state: Creating
        since: '2023-11-14T22:13:30.000Z'
        failures: 0
    decode:
      desiredReplicas: 1
      replicas: 1
      readyReplicas: 0
      updatedReplicas: 1
      drainingReplicas: 0
      revision: 3409a5
      device: Cuda
      image: registry.example.com/engine:1
      inPlace: false
      stableBlueprint: '{"chosenImage": "registry.example.com/engine:1", "imagePullSecrets":
        [{"name": "pull"}], "kvCache": {"blockSize": 32, "prefixCaching": false, "requireRdma":
        true, "transport": "Nixl", "verifyChecksums": true}, "model": {"cacheClaimName":
        "downloads", "dtype": "bfloat16", "maxContextTokens": 8192, "name": "Qwen/Qwen3-32B",
        "revision": "main", "servedNames": ["chat", "qwen"], "tokenSecretRef": {"key":
        "token", "name": "hub"}}, "pinnedImage": "engine:1-cuda", "pinnedModelRevision":
        "commit-1", "pool": {"device": "Cuda", "gpuResourceName": "example.com/gpu",
        "hostCacheTokens": 131072, "kvCacheTokens": 65536, "maxBatchRequests": 32,
        "maxBatchTokens": 4096, "pipelineParallel": 2, "podsPerReplica": 2, "resources":
        {"claims": [{"name": "nic", "request": "rdma"}], "limits": {"cpu": 8}, "requests":
        {"cpu": "500m", "memory": "16Gi"}}, "template": {"metadata": {"annotations":
        {"team": "search"}}, "spec": {"containers": [{"env": [{"name": "NCCL_DEBUG",
        "value": "WARN"}], "name": "engine"}]}}, "tensorParallel": 2, "workerTopologyKey":
        "example.com/rack"}, "role": "decode", "timeouts": {"drainSeconds": 300.0,
        "peerSeconds": 2.5, "queueSeconds": 30.0, "replaceSeconds": 45.0, "stallSeconds":
        90.0, "startupSeconds": 900.0, "transferSeconds": 20.0}}'
      incarnations: 2
      workers:
      - name: chat-decode-1
        incarnation: 4a8bcd8f
        revision: 3409a5
        pods: 2
        scheduledPods: 2
        state: Failed
        since: '2023-11-14T22:13:30.000Z'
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
  prefill: 130bee
  decode: 3409a5
  stable prefill: b1e1e3
  stable decode: a15a82
  coordinator: f6a94a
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
