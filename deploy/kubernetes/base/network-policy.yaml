# In: this namespace, and any labelled gaussnode-client=true. Out: nothing, for the service calls no one.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gaussnode
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: gaussnode
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector: {}
        - namespaceSelector:
            matchLabels:
              gaussnode-client: "true"
      ports:
        - {port: http, protocol: TCP}
