# Generated from operator/pd_operator/api by `python -m pd_operator.api.generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: pdpools.pdcluster.dev
spec:
  group: pdcluster.dev
  scope: Namespaced
  names:
    kind: PDPool
    singular: pdpool
    plural: pdpools
    shortNames:
    - pdp
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
        labelSelectorPath: .status.selector
    additionalPrinterColumns:
    - name: Desired
      type: integer
      jsonPath: .spec.replicas
    - name: Current
      type: integer
      jsonPath: .status.replicas
    - name: Ready
      type: integer
      jsonPath: .status.readyReplicas
    - name: Pinned
      type: boolean
      jsonPath: .status.pinned
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: One pool of a PDCluster, for kubectl scale and autoscalers.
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
          spec:
            type: object
            properties:
              replicas:
                description: The number of workers. Changing it has no lasting effect while the PDCluster sets this pool's
                  `replicas`.
                type: integer
                maximum: 1000
                minimum: 0
                default: 1
          status:
            type: object
            properties:
              replicas:
                description: The number of workers that exist, not counting those that are draining or stopping.
                type: integer
              readyReplicas:
                description: The number of workers that take requests.
                type: integer
              selector:
                description: A label selector that matches one pod of each worker.
                type: string
              pinned:
                description: Whether the PDCluster sets this pool's `replicas`, so that scaling it has no lasting effect.
                type: boolean
