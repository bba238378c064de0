# An 8B model on two GPUs of 24 GB or more, one for each pool. It has not been run on GPUs.
# With `replicas` unset, each pool is scaled through its PDPool:
#
#   kubectl scale pdpool qwen-decode --replicas 3
apiVersion: pdcluster.dev/v1alpha1
kind: PDCluster
metadata:
  name: qwen
spec:
  model:
    name: Qwen/Qwen3-8B
    maxContextTokens: 16384
  prefill: &pool
    device: Cuda
    resources:
      requests: {cpu: 4, memory: 24Gi}
  decode: *pool
  routing:
    maxRetries: 1
