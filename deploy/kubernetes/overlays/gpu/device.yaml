apiVersion: apps/v1
kind: Deployment
metadata:
  name: shardline
spec:
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      initContainers:
        - name: shard
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm} # NCCL needs more than the default 64 MiB
      volumes:
        - {name: shm, emptyDir: {medium: Memory}}
