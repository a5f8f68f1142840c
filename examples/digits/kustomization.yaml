apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - federation.yaml
configMapGenerator:
  - name: digits-code
    files:
      - digits.py
generatorOptions:
  disableNameSuffixHash: true
