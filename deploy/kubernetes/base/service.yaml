apiVersion: v1
kind: Service
metadata:
  name: gaussnode
spec:
  ports:
    - {name: http, port: 80, targetPort: http}
