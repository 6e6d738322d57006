# An inf2 has no disk of its own, and an emptyDir would fill the node's root volume.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shardline
spec:
  strategy: {type: Recreate} # the old pod holds the claim, and the node's chips
  progressDeadlineSeconds: 28800 # to download, load, compile and check
  template:
    spec:
      securityContext:
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: server
          resources:
            requests: {memory: 640Gi} # of the node's 768, since compilers take what is free
      volumes:
        - name: data
          emptyDir: null
          persistentVolumeClaim: {claimName: shardline-data}
        - name: tmp # the compilers' work, and any weights that neuron-legacy has to rewrite
          emptyDir: null
          ephemeral:
            volumeClaimTemplate:
              spec:
                accessModes: [ReadWriteOnce]
                resources:
                  requests: {storage: 200Gi}
