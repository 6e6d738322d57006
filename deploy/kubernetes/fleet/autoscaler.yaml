# The metrics are sums over the routers; deploy/monitoring/adapter.yaml defines them.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: shardline-shard
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: shardline-shard}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: External
      external:
        metric: {name: tgi_queue_size}
        target: {type: AverageValue, averageValue: "4"}
    # An empty queue alone would also remove shards that are busy. This is 3/4 of MAX_BATCH_SIZE.
    - type: External
      external:
        metric: {name: tgi_batch_current_size}
        target: {type: AverageValue, averageValue: "24"}
  behavior:
    scaleDown: # a shard takes minutes to get back
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 120}
