# Checks one GPU node as a worker's pod would find it. See docs/gpu.md.
apiVersion: v1
kind: Pod
metadata:
  name: pd-doctor
spec:
  restartPolicy: Never
  # Name the node pool to check, by one of its labels.
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  automountServiceAccountToken: false
  enableServiceLinks: false
  shareProcessNamespace: true
  securityContext:
    runAsNonRoot: true
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: doctor
      image: pdcluster-engine:0.2.0-cuda
      args: [doctor, --device, cuda]
      # To check RDMA too, add the resources and capabilities that the workers will have.
      resources:
        requests: {cpu: "4", memory: 8Gi}
        limits: {nvidia.com/gpu: "1"}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
        - {name: shm, mountPath: /dev/shm}
  volumes:
    - {name: tmp, emptyDir: {}}
    - {name: shm, emptyDir: {medium: Memory}}
