apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
images:
  - name: gaussnode
    newTag: 0.1.0-gpu
patches:
  - path: deployment.yaml
  - path: autoscaler.yaml
