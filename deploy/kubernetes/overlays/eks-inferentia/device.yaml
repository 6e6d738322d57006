apiVersion: apps/v1
kind: Deployment
metadata:
  name: shardline
spec:
  template:
    spec:
      schedulerName: my-scheduler # AWS's Neuron scheduler extension, which picks connected chips
      nodeSelector:
        node.kubernetes.io/instance-type: inf2.48xlarge
      tolerations:
        - {key: aws.amazon.com/neuron, operator: Exists, effect: NoSchedule}
      initContainers:
        - name: shard
          resources:
            requests: {cpu: "32", memory: 128Gi}
            limits: {aws.amazon.com/neuron: 4} # chips, of two cores each
