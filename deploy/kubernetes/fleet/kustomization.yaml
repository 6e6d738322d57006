# The fleet layout: routers and shards in pods of their own, which scale apart.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - routers
  - shards.yaml
  - budget.yaml
  - autoscaler.yaml
configMapGenerator:
  - name: shardline # the shards' variables
    literals:
      - MODEL_ID=HuggingFaceTB/SmolLM2-135M-Instruct
      - MAX_BATCH_SIZE=32
