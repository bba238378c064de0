# A fleet whose API is in an Istio mesh, with sidecars or in ambient mode, while its own traffic
# stays outside. It has not been run with a mesh.
apiVersion: pdcluster.dev/v1alpha1
kind: PDCluster
metadata:
  name: chat
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  # NIXL and the collectives choose their own ports, so a proxy cannot be told to pass only those.
  prefill: &outside
    template:
      metadata:
        labels: {sidecar.istio.io/inject: "false", istio.io/dataplane-mode: none}
  decode: *outside
  coordinator:
    template:
      metadata:
        annotations:
          traffic.sidecar.istio.io/excludeInboundPorts: "8001,8003"
          traffic.sidecar.istio.io/excludeOutboundPorts: "8001"
---
# In ambient mode, all traffic from the mesh arrives on port 15008, whichever port it is meant for.
# So this also opens the coordinators' ports 8001 and 8003 to the mesh, unless an AuthorizationPolicy
# closes them. A STRICT PeerAuthentication must exempt those two, for the workers and the operator.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: chat-ambient
spec:
  podSelector:
    matchLabels: {pdcluster.dev/cluster: chat, pdcluster.dev/role: coordinator}
  policyTypes: [Ingress]
  ingress:
    - ports: [{protocol: TCP, port: 15008}]
