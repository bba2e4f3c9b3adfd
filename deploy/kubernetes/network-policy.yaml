# The draft port sees every prompt, so only drafters reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: verifier
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: draftwire
      app.kubernetes.io/component: verifier
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 50051
        - port: 8000
    - ports:
        - port: 50052
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: draftwire
              app.kubernetes.io/component: drafter
