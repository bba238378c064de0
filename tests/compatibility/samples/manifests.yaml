# Between them, these give every field a value other than its default.
apiVersion: pdcluster.dev/v1alpha1
kind: PDCluster
metadata: {name: chat, namespace: models, labels: {team: search}}
spec:
  model:
    name: Qwen/Qwen3-32B
    revision: main
    servedNames: [chat, qwen]
    dtype: bfloat16
    maxContextTokens: 8192
    tokenSecretRef: {name: hub, key: token}
    cacheClaimName: downloads
  image: registry.example.com/engine:1
  imagePullSecrets: [{name: pull}]
  prefill: &pool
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
    rollout: {maxSurge: 25%, maxUnavailable: 1}
    resources: &resources
      requests: {cpu: 500m, memory: 16Gi}
      limits: {cpu: 8}
      claims: [{name: nic, request: rdma}]
    template: &template
      metadata: {annotations: {team: search}}
      spec:
        containers: [{name: engine, env: [{name: NCCL_DEBUG, value: WARN}]}]
  decode: {<<: *pool, replicas: 1, tensorParallel: 2}
  coordinator:
    replicas: 3
    apiKeySecretRef: {name: api, key: key}
    maxQueuedRequests: 512
    resources: *resources
    template: *template
  kvCache:
    {blockSize: 32, transport: Nixl, requireRdma: true, prefixCaching: false, verifyChecksums: true}
  routing: {disaggregation: Adaptive, maxRetries: 2}
  timeouts:
    peerSeconds: 2.5
    transferSeconds: 20
    stallSeconds: 90
    replaceSeconds: 45
    startupSeconds: 900
    queueSeconds: 30
    drainSeconds: 300
  rollout: {paused: true, progressDeadlineSeconds: 1200}
---
apiVersion: pdcluster.dev/v1alpha1
kind: PDCluster
metadata: {name: least}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
---
apiVersion: pdcluster.dev/v1alpha1
kind: PDCluster
metadata: {name: air-gapped}
spec:
  model:
    name: llama-3.3-70b
    volume:
      persistentVolumeClaim: {claimName: models, readOnly: true}
