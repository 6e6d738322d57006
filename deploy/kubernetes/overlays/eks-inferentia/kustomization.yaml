# An inf2.48xlarge as three shards of eight cores.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
images:
  - {name: shardline-router, newName: shardline-neuron} # built on a base that suits the node's driver
configMapGenerator:
  - name: shardline
    behavior: merge
    literals:
      - SHARDLINE_REPLICAS=3
patches:
  - path: together.yaml
    target: {kind: Deployment}
  - path: device.yaml
