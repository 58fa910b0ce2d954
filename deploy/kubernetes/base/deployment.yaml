apiVersion: apps/v1
kind: Deployment
metadata:
  name: gaussnode
spec:
  # The autoscaler owns the number of replicas.
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The pause below, then GAUSSNODE_SHUTDOWN_SECONDS, and some to spare.
      terminationGracePeriodSeconds: 35
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: gaussnode
      containers:
        - name: gaussnode
          image: gaussnode:0.1.0
          ports:
            - {name: http, containerPort: 8000}
          env:
            - name: GAUSSNODE_API_KEYS
              valueFrom:
                secretKeyRef: {name: gaussnode, key: api-keys}
          resources:
            # The request covers the memory budget, and the limit the largest request that the default limits allow.
            # The service sizes its threads by the CPU limit.
            requests: {cpu: "2", memory: 2Gi}
            limits: {cpu: "2", memory: 5Gi}
          startupProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            timeoutSeconds: 3
          readinessProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          lifecycle:
            # New connections keep arriving until every proxy has heard that the pod is going.
            preStop:
              exec: {command: [sleep, "5"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {sizeLimit: 256Mi}
