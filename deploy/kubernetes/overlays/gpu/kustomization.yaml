# One shard, split over as many NVIDIA GPUs as it is given.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
images:
  - {name: shardline-cpu, newName: shardline-cuda}
patches:
  - path: device.yaml
