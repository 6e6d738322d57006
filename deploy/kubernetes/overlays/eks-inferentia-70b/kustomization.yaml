# Llama-3-70B as one shard over the 24 cores of an inf2.48xlarge.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../eks-inferentia
  - claim.yaml
configMapGenerator:
  - name: shardline
    behavior: merge
    literals:
      - MODEL_ID=meta-llama/Meta-Llama-3-70B-Instruct
      - SHARDLINE_REPLICAS=1
      - MAX_BATCH_SIZE=16
      - MAX_TOTAL_TOKENS=8192
      - SHARDLINE_START_TIMEOUT=7200 # enough for 141 GB at 20 MB/s
      - SHARDLINE_COMPILE_TIMEOUT=7200
patches:
  - path: disks.yaml
