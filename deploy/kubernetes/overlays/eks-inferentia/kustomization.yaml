# An inf2.48xlarge as three shards of eight cores, each in a container of its own.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
images:
  - {name: shardline-cpu, newName: shardline-neuron}
patches:
  - path: device.yaml
  - path: shards.yaml
    target: {kind: Deployment}
