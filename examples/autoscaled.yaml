# An 8B model on up to eight GPUs, divided between the pools as the load needs. After a quarter of an
# hour with no request it gives them all up, and the next request brings it back.
# It has not been run on GPUs.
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
  roleSwitching: true
  autoscaling:
    timeToFirstTokenSeconds: 2
    interTokenSeconds: 0.05
    prefill: {minReplicas: 0}
    decode: {minReplicas: 0}
    maxRanks: 8
