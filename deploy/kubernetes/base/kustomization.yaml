# The sidecar layout: in each pod, a router and its shards share a Unix socket.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
configMapGenerator:
  - name: shardline # any of Shardline's variables; every container gets them
    literals:
      - MODEL_ID=HuggingFaceTB/SmolLM2-135M-Instruct
