# One shard over the eight chips of a TPU v5e host.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
images:
  - {name: shardline-cpu, newName: shardline-tpu}
patches:
  - path: device.yaml
