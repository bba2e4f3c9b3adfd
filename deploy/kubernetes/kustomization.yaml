# See docs/scaling.md. Nothing here has run on a cluster.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: draftwire
resources:
  - verifier.yaml
  - drafter.yaml
  - network-policy.yaml
  - autoscaling.yaml

# Build the Dockerfile's gpu target, and name your copy here with newName.
images:
  - name: draftwire
    newTag: 0.1.0

# A change of models renames the map, which rolls the pods that use it.
configMapGenerator:
  - name: target
    literals:
      - DRAFTWIRE_MODEL=HuggingFaceTB/SmolLM2-1.7B-Instruct
  - name: draft
    literals:
      - DRAFTWIRE_DRAFT_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
