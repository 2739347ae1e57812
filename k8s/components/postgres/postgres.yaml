# It has no disruption budget: reports wait while its one pod moves, and a budget would stop a drain.
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: headwatch-postgres
spec:
  serviceName: headwatch-postgres
  selector:
    matchLabels: {app.kubernetes.io/name: headwatch-postgres}
  template:
    metadata:
      labels: {app.kubernetes.io/name: headwatch-postgres}  # `part-of` would open it to all of Ray
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        runAsUser: 999  # the image's `postgres`
        runAsGroup: 999
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: postgres
          image: postgres:17-trixie  # another Debian may sort text differently, which spoils indexes
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          args: [-c, shared_buffers=512MB]
          env:
            - {name: POSTGRES_USER, value: headwatch}
            - {name: POSTGRES_DB, value: headwatch}
            - name: POSTGRES_PASSWORD
              valueFrom: {secretKeyRef: {name: headwatch-postgres, key: password}}
            # It must own an empty folder, and a volume's top belongs to root and has `lost+found`.
            - {name: PGDATA, value: /var/lib/postgresql/data/17}
          ports: [{name: postgres, containerPort: 5432}]
          startupProbe:
            # Over TCP, since the server that sets up a new database listens only on a socket.
            exec: &ready {command: [pg_isready, --host=127.0.0.1, --username=headwatch]}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360  # for recovery after a crash
          readinessProbe: {exec: *ready, timeoutSeconds: 5}
          livenessProbe: {exec: *ready, timeoutSeconds: 5, failureThreshold: 30}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {cpu: "4", memory: 2Gi}
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql/data}
            - {name: shm, mountPath: /dev/shm}
      volumes: [{name: shm, emptyDir: {medium: Memory, sizeLimit: 256Mi}}]  # for parallel queries
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 25Gi}}  # over twice HEADWATCH_STORE_BYTES
---
apiVersion: v1
kind: Service
metadata:
  name: headwatch-postgres
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: headwatch-postgres}
  ports: [{name: postgres, port: 5432}]
