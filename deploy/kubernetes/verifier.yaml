apiVersion: apps/v1
kind: Deployment
metadata:
  name: verifier
spec:
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: draftwire
      app.kubernetes.io/component: verifier
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  minReadySeconds: 340 # beyond --max-connection-age, so that clients know a pod before the next stops
  progressDeadlineSeconds: 4200 # beyond the startup probe
  template:
    metadata:
      labels: *labels
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      nodeSelector:
        draftwire/pool: verifier
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      terminationGracePeriodSeconds: 140 # beyond the pause below and --shutdown-grace
      enableServiceLinks: false # their variables could pass for DRAFTWIRE_ options
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: verifier
          image: draftwire
          args:
            - verifier
            - --device=cuda
            - --host=0.0.0.0
            - --port=50051
            - --http-port=8000
            - --memory-fraction=0.8 # the GPU is its own
            - --draft-token-file=/secrets/draft-token
            - --api-key-file=/secrets/api-key
            - --draft-port=50052
            - --shutdown-grace=120
            - --max-connection-age=300 # so that gRPC clients find new replicas
          envFrom:
            - configMapRef: {name: target}
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: draftwire, key: hf-token, optional: true}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8000}
            - {name: draft, containerPort: 50052}
          startupProbe:
            grpc: {port: 50051}
            periodSeconds: 5
            failureThreshold: 720 # an hour, for the download
          readinessProbe:
            grpc: {port: 50051}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            grpc: {port: 50051}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              sleep: {seconds: 10} # until the services have dropped it
          resources:
            requests: {cpu: "2", memory: 8Gi, ephemeral-storage: 10Gi}
            limits: {nvidia.com/gpu: "1"}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: secrets, mountPath: /secrets, readOnly: true}
            - {name: models, mountPath: /models}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: secrets
          secret:
            secretName: draftwire
            items:
              - {key: draft-token, path: draft-token}
              - {key: api-key, path: api-key}
        - {name: models, emptyDir: {}}
        - {name: shared-memory, emptyDir: {medium: Memory}}
---
# Its name gives every ready pod's address: gRPC clients balance over them, and drafters dial each.
apiVersion: v1
kind: Service
metadata:
  name: verifiers
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: draftwire
    app.kubernetes.io/component: verifier
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: draft, port: 50052, targetPort: draft}
---
apiVersion: v1
kind: Service
metadata:
  name: openai
spec:
  selector:
    app.kubernetes.io/name: draftwire
    app.kubernetes.io/component: verifier
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: verifier
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: draftwire
      app.kubernetes.io/component: verifier
