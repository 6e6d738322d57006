# For the Inferentia overlays: take the graphs from your claim `shardline-graphs`, which holds what
# `shardline compile` wrote. Many pods may share it.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: shardline
      spec:
        template:
          spec:
            containers:
              - name: server
                env:
                  - {name: SHARDLINE_CACHE_DIR, value: /graphs}
                volumeMounts:
                  - {name: graphs, mountPath: /graphs, readOnly: true}
            volumes:
              - name: graphs
                persistentVolumeClaim: {claimName: shardline-graphs, readOnly: true}
