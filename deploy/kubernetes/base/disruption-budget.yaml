apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gaussnode
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: gaussnode
