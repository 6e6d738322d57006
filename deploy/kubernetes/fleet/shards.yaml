apiVersion: apps/v1
kind: Deployment
metadata:
  name: shardline-shard
spec:
  progressDeadlineSeconds: 7200 # a large model downloads and compiles for long
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: shardline
      app.kubernetes.io/component: shard
  template:
    metadata:
      labels: *labels
    spec:
      terminationGracePeriodSeconds: 40
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: shard
          image: shardline-cuda
          args: [shard, --listen, "0.0.0.0:50051"]
          envFrom:
            - configMapRef: {name: shardline}
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: shardline, key: HF_TOKEN, optional: true}
          ports:
            - {name: grpc, containerPort: 50051}
          startupProbe: # a shard ends by itself if a phase of its start is stuck
            grpc: {port: 50051}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2880
          readinessProbe:
            grpc: {port: 50051}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            exec:
              command: [shardline, health, --live, "127.0.0.1:50051"]
            periodSeconds: 20
            timeoutSeconds: 10
          lifecycle:
            preStop: # as long as a router's, which may be stopping too and still admits requests
              sleep: {seconds: 5}
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        - {name: data, emptyDir: {}} # models and compiled kernels
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}} # NCCL needs more than the default 64 MiB
