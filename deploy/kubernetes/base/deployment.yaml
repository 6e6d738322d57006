apiVersion: apps/v1
kind: Deployment
metadata:
  name: shardline
spec:
  progressDeadlineSeconds: 7200 # a large model downloads and compiles for long
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: shardline
      app.kubernetes.io/component: server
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
      initContainers:
        - name: shard
          restartPolicy: Always # a native sidecar: it is stopped only after the router has exited
          image: shardline-cpu
          args: [shard]
          envFrom:
            - configMapRef: {name: shardline}
          env:
            - {name: SHARDLINE_LISTEN, value: "unix:///run/shardline/0"}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: shardline, key: HF_TOKEN, optional: true}
          # The next container starts once this passes, so it does not wait for the model. There is
          # no readiness probe, since the router's tells whether the shard is ready.
          startupProbe:
            exec: &answers
              command: [shardline, health, --live, $(SHARDLINE_LISTEN)]
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 180
          # Loading libraries from a cold disk can silence a healthy shard for minutes.
          livenessProbe:
            exec: *answers
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 12
          volumeMounts:
            - {name: sockets, mountPath: /run/shardline}
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      containers:
        - name: router
          image: shardline-router
          args: [router]
          envFrom:
            - configMapRef: {name: shardline}
          env:
            - {name: SHARDLINE_SHARD, value: "unix:///run/shardline/0"}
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
          volumeMounts:
            - {name: sockets, mountPath: /run/shardline}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        - {name: sockets, emptyDir: {}}
        - {name: data, emptyDir: {}} # models and compiled graphs
        - {name: tmp, emptyDir: {}}
