- op: replace
  path: /spec/rayClusterConfig/headGroupSpec/template/spec/volumes/0
  value: {name: models, persistentVolumeClaim: {claimName: headwatch-models}}
- op: replace
  path: /spec/rayClusterConfig/headGroupSpec/template/spec/volumes/1
  value: {name: profiles, persistentVolumeClaim: {claimName: headwatch-profiles}}
# New profiles are written from the head, which has the store and runs no model.
- {op: remove, path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/volumeMounts/1/readOnly}
- {op: remove, path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/volumeMounts/5/readOnly}
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources/requests/ephemeral-storage
  value: 2Gi
