apiVersion: v1
kind: Service
metadata:
  name: shardline
spec:
  selector:
    app.kubernetes.io/name: shardline
    app.kubernetes.io/component: router
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: v1
kind: Service
metadata:
  name: shardline-shards
spec:
  clusterIP: None # its name resolves to every ready shard, and the routers choose among them
  selector:
    app.kubernetes.io/name: shardline
    app.kubernetes.io/component: shard
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
---
# A shard asks for no key, so only routers may call it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: shardline-shards
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: shardline
      app.kubernetes.io/component: shard
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: shardline
              app.kubernetes.io/component: router
      ports:
        - port: 50051
