apiVersion: apps/v1
kind: Deployment
metadata:
  name: shardline
spec:
  template:
    spec:
      nodeSelector:
        node.kubernetes.io/instance-type: inf2.48xlarge
      tolerations:
        - {key: aws.amazon.com/neuron, operator: Exists, effect: NoSchedule}
      containers:
        - name: server
          startupProbe: # `serve` imports torch before it listens, perhaps from a cold disk
            failureThreshold: 600
          livenessProbe: # compilers may take every CPU, and a restart would undo their work
            failureThreshold: 18
          resources:
            requests: {cpu: "96", memory: 384Gi}
            limits: {aws.amazon.com/neuron: 12} # every chip, of two cores each
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: shm, emptyDir: {medium: Memory}} # the default is 64 MiB
