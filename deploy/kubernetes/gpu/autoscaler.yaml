apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: gaussnode
spec:
  minReplicas: 1
  maxReplicas: 4
