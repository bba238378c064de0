# A 70B model on five nodes of four 80 GB GPUs, with KV moved over RDMA. It has not been run on GPUs.
# Three narrow prefill workers take a node each, and one wide decode worker spans two.
#
# It needs the Secret `hugging-face` and a ReadWriteMany claim, `models`. The RDMA resource and the
# node label are those of your device plugin and your network. The nodes' container runtime must
# allow unlimited locked memory (for containerd, LimitMEMLOCK=infinity).
apiVersion: pdcluster.dev/v1alpha1
kind: PDCluster
metadata:
  name: llama
spec:
  model:
    name: meta-llama/Llama-3.3-70B-Instruct
    servedNames: [llama-70b]
    maxContextTokens: 32768
    tokenSecretRef: {name: hugging-face, key: token}
    cacheClaimName: models
  prefill:
    replicas: 3
    tensorParallel: 4
    device: Cuda
    rollout: {maxSurge: 0, maxUnavailable: 1}
    resources: &node
      requests: {cpu: 32, memory: 256Gi}
      limits: {rdma/ib: 1}
  decode:
    replicas: 1
    tensorParallel: 4
    pipelineParallel: 2
    podsPerReplica: 2
    workerTopologyKey: topology.kubernetes.io/zone
    device: Cuda
    hostCacheTokens: 262144
    resources: *node
  kvCache:
    requireRdma: true
  routing:
    maxRetries: 2
  timeouts:
    startupSeconds: 3600
