# Scales both pools of the PDCluster `chat`, in the namespace `default`, with KEDA. Leave `replicas`
# out of the PDCluster, or it pins the pool. It has not been run with KEDA.
#
# KEDA divides a query's value by the number of workers, so each query gives a total: utilization
# times ready workers, and waiting requests. By default KEDA reads a missing series as zero, and
# would shrink the pools whenever Prometheus cannot reach the coordinators.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: chat-prefill
spec:
  scaleTargetRef: {apiVersion: pdcluster.dev/v1alpha1, kind: PDPool, name: chat-prefill}
  minReplicaCount: 1
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: # a worker takes minutes to come back
          stabilizationWindowSeconds: 600
          policies: [{type: Pods, value: 1, periodSeconds: 120}]
  triggers:
    - type: prometheus
      metadata:
        serverAddress: &prometheus http://prometheus-operated.monitoring.svc:9090
        threshold: "0.7"
        ignoreNullValues: "false"
        query: >-
          max(avg_over_time(pdcluster_pool_utilization_ratio{namespace="default",pdcluster="chat",role="prefill"}[1m]))
          * max(pdcluster_workers{namespace="default",pdcluster="chat",role="prefill",state="Ready"})
    - type: prometheus
      metadata:
        serverAddress: *prometheus
        threshold: "8"
        ignoreNullValues: "false"
        query: sum(pdcluster_requests_waiting{namespace="default",pdcluster="chat",role="prefill"})
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: chat-decode
spec:
  scaleTargetRef: {apiVersion: pdcluster.dev/v1alpha1, kind: PDPool, name: chat-decode}
  minReplicaCount: 1
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:
          stabilizationWindowSeconds: 600
          policies: [{type: Pods, value: 1, periodSeconds: 120}]
  triggers:
    - type: prometheus
      metadata:
        serverAddress: &prometheus http://prometheus-operated.monitoring.svc:9090
        threshold: "0.8"
        ignoreNullValues: "false"
        query: >-
          max(avg_over_time(pdcluster_pool_utilization_ratio{namespace="default",pdcluster="chat",role="decode"}[1m]))
          * max(pdcluster_workers{namespace="default",pdcluster="chat",role="decode",state="Ready"})
    - type: prometheus
      metadata:
        serverAddress: *prometheus
        threshold: "8"
        ignoreNullValues: "false"
        query: sum(pdcluster_requests_waiting{namespace="default",pdcluster="chat",role="decode"})
