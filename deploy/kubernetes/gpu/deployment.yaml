apiVersion: apps/v1
kind: Deployment
metadata:
  name: gaussnode
spec:
  # A cluster may have no spare GPU for an extra pod.
  strategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: gaussnode
          resources:
            # The CUDA libraries take host memory too.
            requests: {memory: 4Gi}
            limits: {memory: 7Gi, nvidia.com/gpu: 1}
          startupProbe:
            failureThreshold: 150
