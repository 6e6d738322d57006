apiVersion: v1
kind: Service
metadata:
  name: shardline
spec:
  selector:
    app.kubernetes.io/name: shardline
    app.kubernetes.io/component: server
  ports:
    - {name: http, port: 80, targetPort: http}
