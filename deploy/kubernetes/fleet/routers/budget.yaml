apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: shardline-router
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: shardline
      app.kubernetes.io/component: router
