# The operator has an autoscaler of its own: see docs/autoscaling.md. This is the alternative.
#
# Scales both pools of the PDCluster `chat` with HorizontalPodAutoscalers. Leave `replicas` out of
# the PDCluster, or it pins the pool. It has not been run with a metrics adapter.
#
# It needs this rule among prometheus-adapter's `rules.external`:
#
#   - seriesQuery: pdcluster_pool_utilization_ratio
#     resources: {overrides: {namespace: {resource: namespace}}}
#     metricsQuery: max by (pdcluster, role) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: chat-prefill
spec:
  scaleTargetRef: {apiVersion: pdcluster.dev/v1alpha1, kind: PDPool, name: chat-prefill}
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: External
      external:
        metric:
          name: pdcluster_pool_utilization_ratio
          selector: {matchLabels: {pdcluster: chat, role: prefill}}
        target: {type: Value, value: 700m}
  behavior:
    scaleDown: # a worker takes minutes to come back
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 120}]
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: chat-decode
spec:
  scaleTargetRef: {apiVersion: pdcluster.dev/v1alpha1, kind: PDPool, name: chat-decode}
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: External
      external:
        metric:
          name: pdcluster_pool_utilization_ratio
          selector: {matchLabels: {pdcluster: chat, role: decode}}
        target: {type: Value, value: 800m}
  behavior:
    scaleDown: # a worker takes minutes to come back
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 120}]
