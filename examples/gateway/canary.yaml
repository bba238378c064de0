# A tenth of the requests for the model `chat` go to a second fleet. It has not been run with a
# gateway. It needs only a Gateway named `inference`, with no extension. Both fleets must serve the
# same name and accept the same API key.
apiVersion: pdcluster.dev/v1alpha1
kind: PDCluster
metadata:
  name: stable
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    servedNames: [chat]
---
apiVersion: pdcluster.dev/v1alpha1
kind: PDCluster
metadata:
  name: canary
spec:
  model:
    name: HuggingFaceTB/SmolLM2-360M-Instruct
    servedNames: [chat]
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: chat
spec:
  parentRefs: [{name: inference}]
  rules:
    - matches:
        - path: {type: PathPrefix, value: /v1}
      backendRefs:
        - {name: stable, port: 8000, weight: 90}
        - {name: canary, port: 8000, weight: 10}
      timeouts: {request: 0s} # no limit, since an answer can stream for minutes
