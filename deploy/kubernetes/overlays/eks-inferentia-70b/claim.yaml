# The weights and the compiled graphs, which outlive the pod.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: shardline-data
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 400Gi} # two revisions of the model, and their graphs
