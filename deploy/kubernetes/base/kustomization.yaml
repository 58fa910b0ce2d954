apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: gaussnode
labels:
  - pairs:
      app.kubernetes.io/name: gaussnode
    includeSelectors: true
resources:
  - namespace.yaml
  - deployment.yaml
  - service.yaml
  - autoscaler.yaml
  - disruption-budget.yaml
  - network-policy.yaml
