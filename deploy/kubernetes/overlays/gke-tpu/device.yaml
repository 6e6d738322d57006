apiVersion: apps/v1
kind: Deployment
metadata:
  name: shardline
spec:
  template:
    spec:
      nodeSelector:
        cloud.google.com/gke-tpu-accelerator: tpu-v5-lite-podslice
        cloud.google.com/gke-tpu-topology: 2x4
      tolerations:
        - {key: google.com/tpu, operator: Exists, effect: NoSchedule}
      # Root, to open the chips and lock memory. The router must be the user who owns the socket.
      securityContext: {runAsNonRoot: false, runAsUser: 0}
      initContainers:
        - name: shard
          resources:
            requests: {cpu: "16", memory: 64Gi}
            limits: {google.com/tpu: 8}
          securityContext:
            capabilities: {add: [IPC_LOCK]}
