# Two models behind one endpoint, chosen by the `model` of each request. It has not been run with a
# gateway. It needs a Gateway named `inference` with the inference extension, an endpoint picker for
# each pool (the Services smollm-epp and qwen-epp), and the extension's body-based router, which
# copies `model` into the header X-Gateway-Model-Name.
apiVersion: pdcluster.dev/v1alpha1
kind: PDCluster
metadata:
  name: smollm
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    servedNames: [smollm]
---
apiVersion: pdcluster.dev/v1alpha1
kind: PDCluster
metadata:
  name: qwen
spec:
  model:
    name: Qwen/Qwen3-0.6B
    servedNames: [qwen]
---
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: smollm
spec:
  selector:
    matchLabels: {pdcluster.dev/cluster: smollm, pdcluster.dev/role: coordinator}
  targetPorts: [{number: 8000}]
  endpointPickerRef: {name: smollm-epp, port: {number: 9002}, failureMode: FailOpen}
---
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: qwen
spec:
  selector:
    matchLabels: {pdcluster.dev/cluster: qwen, pdcluster.dev/role: coordinator}
  targetPorts: [{number: 8000}]
  endpointPickerRef: {name: qwen-epp, port: {number: 9002}, failureMode: FailOpen}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: models
spec:
  parentRefs: [{name: inference}]
  rules:
    - matches:
        - path: {type: PathPrefix, value: /v1}
          headers: [{name: X-Gateway-Model-Name, value: smollm}]
      backendRefs: [{group: inference.networking.k8s.io, kind: InferencePool, name: smollm}]
      timeouts: {request: 0s} # no limit, since an answer can stream for minutes
    - matches:
        - path: {type: PathPrefix, value: /v1}
          headers: [{name: X-Gateway-Model-Name, value: qwen}]
      backendRefs: [{group: inference.networking.k8s.io, kind: InferencePool, name: qwen}]
      timeouts: {request: 0s} # no limit, since an answer can stream for minutes
