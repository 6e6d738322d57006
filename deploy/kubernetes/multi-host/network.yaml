# Ranks talk on ports that they choose, without authentication, so only they may reach each other.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: shardline-ranks
spec:
  podSelector: &ranks
    matchLabels:
      app.kubernetes.io/name: shardline
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [shard, worker]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: *ranks
