# These metrics come through the Prometheus Adapter, with the rules in adapter-values.yaml.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: verifier
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: verifier}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: draftwire_num_requests_running}
        target: {type: AverageValue, averageValue: "32"} # half of --max-batch
    - type: Pods
      pods:
        metric: {name: draftwire_num_requests_waiting}
        target: {type: AverageValue, averageValue: "2"}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: drafter
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: drafter}
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: draftwire_drafter_busy}
        target: {type: AverageValue, averageValue: "500m"}
    - type: Pods
      pods:
        metric: {name: draftwire_drafter_sequences}
        target: {type: AverageValue, averageValue: "48"} # of --max-batch's 64
