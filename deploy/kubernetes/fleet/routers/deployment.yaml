apiVersion: apps/v1
kind: Deployment
metadata:
  name: shardline-router
spec:
  replicas: 2
  progressDeadlineSeconds: 7200 # a router is ready only once a shard is
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: shardline
      app.kubernetes.io/component: router
  template:
    metadata:
      labels: *labels
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "3000"
    spec:
      terminationGracePeriodSeconds: 40 # 5 of preStop, 25 of draining, and time to exit
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: router
          image: shardline-router
          args: [router]
          env:
            - {name: SHARDLINE_SHARD, value: "shardline-shards:50051"}
            # More than the shards hold, so that a queue can form for the autoscaler to see.
            - {name: MAX_CONCURRENT_REQUESTS, value: "1024"}
            - name: API_KEY
              valueFrom:
                secretKeyRef: {name: shardline, key: API_KEY, optional: true}
          ports:
            - {name: http, containerPort: 3000}
          startupProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /live, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop: # a draining router refuses requests, so first let the Service drop it
              sleep: {seconds: 5}
          resources:
            requests: {cpu: "1", memory: 1Gi}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
