apiVersion: apps/v1
kind: Deployment
metadata:
  name: drafter
spec:
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: draftwire
      app.kubernetes.io/component: drafter
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  progressDeadlineSeconds: 3900 # beyond the startup probe
  template:
    metadata:
      labels: *labels
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      nodeSelector:
        draftwire/pool: drafter
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      enableServiceLinks: false # their variables could pass for DRAFTWIRE_ options
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: drafter
          image: draftwire
          args:
            - drafter
            - --device=cuda
            - --host=0.0.0.0
            - --port=50053
            - --http-port=8000
            - --memory-fraction=0.8 # the GPU is its own
            - --draft-token-file=/secrets/draft-token
            - --verifier=verifiers:50052
          envFrom:
            - configMapRef: {name: target}
            - configMapRef: {name: draft}
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: draftwire, key: hf-token, optional: true}
          ports:
            - {name: grpc, containerPort: 50053}
            - {name: http, containerPort: 8000}
          startupProbe:
            grpc: {port: 50053}
            periodSeconds: 5
            failureThreshold: 720 # an hour, for the download
          readinessProbe:
            grpc: {port: 50053}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            grpc: {port: 50053}
            timeoutSeconds: 5
            failureThreshold: 6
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
        - {name: models, emptyDir: {}}
        - {name: shared-memory, emptyDir: {medium: Memory}}
