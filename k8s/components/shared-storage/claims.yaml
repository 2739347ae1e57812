---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: headwatch-models
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 200Gi}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: headwatch-profiles
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 1Gi}}
