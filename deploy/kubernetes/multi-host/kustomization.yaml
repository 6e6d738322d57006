# The fleet's routers, before shards that each span several GPU hosts.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../fleet/routers
  - group.yaml
  - network.yaml
