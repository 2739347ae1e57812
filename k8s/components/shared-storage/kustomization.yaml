# The model is downloaded once for all pods, and a profile written on the head reaches them all.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
namespace: headwatch
resources: [claims.yaml]
patches:
  - target: {kind: RayService}
    path: rayservice.yaml
replacements:  # from the head to however many worker groups there are
  - source:
      kind: RayService
      fieldPath: spec.rayClusterConfig.headGroupSpec.template.spec.volumes.[name=models]
    targets:
      - select: {kind: RayService}
        fieldPaths: ["spec.rayClusterConfig.workerGroupSpecs.*.template.spec.volumes.[name=models]"]
  - source:
      kind: RayService
      fieldPath: spec.rayClusterConfig.headGroupSpec.template.spec.volumes.[name=profiles]
    targets:
      - select: {kind: RayService}
        fieldPaths: ["spec.rayClusterConfig.workerGroupSpecs.*.template.spec.volumes.[name=profiles]"]
