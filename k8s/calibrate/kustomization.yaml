# Fits a profile to a model, on the volumes of components/shared-storage.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: headwatch
resources: [job.yaml]
images:
  - {name: headwatch, newName: headwatch, newTag: 0.1.0}
