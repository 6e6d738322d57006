apiVersion: apps/v1
kind: Deployment
metadata:
  name: shardline
spec:
  template:
    spec:
      initContainers:
        - name: shard
          resources:
            limits: {cpu: "4", memory: 8Gi} # the shard sizes its threads and KV cache by these
