# The reports go to a PostgreSQL of their own, and so outlive the head pod.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
namespace: headwatch
resources: [postgres.yaml, network.yaml]
patches:
  # Every pod gets the URL, as Ray may build the application in any. Only the head gets the password.
  - patch: |
      apiVersion: v1
      kind: ConfigMap
      metadata: {name: headwatch-environment, namespace: headwatch}
      data:
        HEADWATCH_STORE: postgresql://headwatch@headwatch-postgres/headwatch
        HEADWATCH_STORE_BYTES: 10GiB
  - target: {kind: RayService}
    patch: |
      - op: add
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/env/-
        value:
          name: PGPASSWORD
          valueFrom: {secretKeyRef: {name: headwatch-postgres, key: password}}
