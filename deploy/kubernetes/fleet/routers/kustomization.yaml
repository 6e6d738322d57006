# Routers, before whichever pods are labelled as shards.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - network.yaml
  - budget.yaml
