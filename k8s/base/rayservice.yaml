apiVersion: ray.io/v1
kind: RayService
metadata:
  name: headwatch
spec:
  # `args` are the flags of `headwatch serve`, and so of `vllm serve`.
  serveConfigV2: |
    applications:
      - name: headwatch
        import_path: serving.app:build
        args:
          model: HuggingFaceTB/SmolLM2-135M-Instruct
          node_groups: true
          replicas: 2
          max_replicas: 8
          replica_gpus: 1
          analyzers: 2
          max_analyzers: 4
          analyzer_gpus: 1
          drain_seconds: 300
          shadow_bytes: 28GiB  # of the pod's 64
  rayClusterDeletionDelaySeconds: 330  # after an upgrade, for the old cluster's streams
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
      securityContext: &unprivileged
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}

    headGroupSpec:  # Ray's own services and the policy actors
      rayStartParams:
        num-cpus: "0"
        num-gpus: "0"
        metrics-export-port: "8090"  # KubeRay's default is Headwatch's own 8080
        object-store-memory: "1000000000"
      template:
        metadata:
          labels: {app.kubernetes.io/part-of: headwatch, app.kubernetes.io/component: head}
        spec:
          enableServiceLinks: false  # their variables would look like Headwatch's settings
          securityContext: &nonroot
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 10001
            fsGroup: 10001
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray
              image: headwatch
              securityContext: *unprivileged
              env:
                - {name: NVIDIA_VISIBLE_DEVICES, value: void}  # the image asks for all
              envFrom: &environment
                - configMapRef: {name: headwatch-environment}
                - configMapRef: {name: headwatch-traces, optional: true}
                - secretRef: {name: headwatch-keys}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
                - {name: metrics, containerPort: 8090}
                - {name: headwatch, containerPort: 8080}
              resources:
                requests: {cpu: "4", memory: 12Gi, ephemeral-storage: 10Gi}  # the store and logs
                limits: {cpu: "4", memory: 12Gi}
              startupProbe: &starting
                httpGet: &ray-is-up {path: /api/healthz, port: 52365}
                periodSeconds: 5
                failureThreshold: 60
              livenessProbe: &alive
                httpGet: *ray-is-up
                timeoutSeconds: 5
                failureThreshold: 12
              readinessProbe:
                httpGet: *ray-is-up
                timeoutSeconds: 5
                failureThreshold: 6
              volumeMounts: &mounts
                - {name: models, mountPath: /models}
                - {name: profiles, mountPath: /profiles, readOnly: true}
                - {name: policy, mountPath: /etc/headwatch, readOnly: true}
                - {name: shm, mountPath: /dev/shm}
                - {name: state, mountPath: /state/headwatch}
                # Without `profile` in `args`, replicas follow a folder in here.
                - {name: profiles, mountPath: /state/headwatch/profiles, readOnly: true}
          volumes: &volumes
            - {name: models, emptyDir: {}}
            - {name: profiles, configMap: {name: headwatch-profile, optional: true}}
            - {name: policy, configMap: {name: headwatch-policy}}
            - {name: shm, emptyDir: {medium: Memory, sizeLimit: 6Gi}}
            - {name: state, emptyDir: {sizeLimit: 8Gi}}  # only the head writes to it

    workerGroupSpecs:  # each may have one pod more than its actors, for a successor
      - groupName: replicas
        replicas: 2
        minReplicas: 2
        maxReplicas: 9
        resources: {headwatch_replica: "1"}
        rayStartParams: &worker-parameters
          metrics-export-port: "8090"
          object-store-memory: "4000000000"
        template:
          metadata:
            labels: {app.kubernetes.io/part-of: headwatch, app.kubernetes.io/component: replica}
          spec:
            <<: &worker-pod
              enableServiceLinks: false
              automountServiceAccountToken: false
              terminationGracePeriodSeconds: 630
              securityContext: *nonroot
              tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
              volumes: *volumes
            containers:
              - <<: &worker
                  name: ray
                  image: headwatch
                  securityContext: *unprivileged
                  envFrom: *environment
                  ports:
                    - {name: serve, containerPort: 8000}
                    - {name: metrics, containerPort: 8090}
                  startupProbe: *starting
                  livenessProbe: *alive
                  readinessProbe:  # the proxy's, which fails as soon as the pod drains
                    httpGet: {path: /-/healthz, port: 8000}
                    periodSeconds: 5
                    timeoutSeconds: 5
                    failureThreshold: 1
                  volumeMounts: *mounts
                resources:  # The storage is for the model cache, and fits 8B weights.
                  requests: {cpu: "6", memory: 64Gi, nvidia.com/gpu: "1", ephemeral-storage: 24Gi}
                  limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "1"}
      - groupName: analyzers
        replicas: 2
        minReplicas: 2
        maxReplicas: 5
        resources: {headwatch_analyzer: "1"}
        rayStartParams: *worker-parameters
        template:
          metadata:
            labels: {app.kubernetes.io/part-of: headwatch, app.kubernetes.io/component: analyzer}
          spec:
            <<: *worker-pod
            containers:
              - <<: *worker
                resources:
                  requests: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "8", memory: 16Gi, nvidia.com/gpu: "1"}
