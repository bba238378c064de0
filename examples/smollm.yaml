# A small model on CPUs: one prefill and one decode worker, with a download of 270 MB.
#
#   pdcluster up examples/smollm.yaml          as local processes
#   kubectl apply -f examples/smollm.yaml      on Kubernetes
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
