apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: gaussnode
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: gaussnode}
  minReplicas: 2
  maxReplicas: 20
  metrics:
    - type: Resource
      resource:
        name: cpu
        # Small calls run on one core of the two, so a pod can be saturated at 50%.
        target: {type: Utilization, averageUtilization: 40}
