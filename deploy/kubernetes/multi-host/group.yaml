apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: shardline-group
spec:
  replicas: 1 # shards
  startupPolicy: LeaderCreated # the leader is ready only after its workers have joined
  leaderWorkerTemplate:
    size: 2 # hosts in each
    restartPolicy: RecreateGroupOnPodRestart
    workerTemplate: # a worker serves nothing to probe; the leader watches it
      metadata:
        labels:
          app.kubernetes.io/name: shardline
          app.kubernetes.io/component: worker
      spec: &pod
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
          - &node
            name: shard
            image: shardline-cuda
            args:
              - shard
              - --listen=0.0.0.0:50051
              - --num-nodes=$(LWS_GROUP_SIZE)
              - --node-rank=$(LWS_WORKER_INDEX)
              - --master-addr=$(LWS_LEADER_ADDRESS)
            env:
              - {name: MODEL_ID, value: meta-llama/Llama-3.1-405B-Instruct}
              - name: HF_TOKEN
                valueFrom:
                  secretKeyRef: {name: shardline, key: HF_TOKEN, optional: true}
            lifecycle:
              preStop: # as long as a router's, which may be stopping too and still admits requests
                sleep: {seconds: 5}
            resources:
              requests: {cpu: "32", memory: 128Gi}
              limits: {nvidia.com/gpu: 8}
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
    leaderTemplate:
      metadata:
        labels:
          app.kubernetes.io/name: shardline
          app.kubernetes.io/component: shard
      spec:
        <<: *pod
        containers:
          - <<: *node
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
