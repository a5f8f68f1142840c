# Needs: pip install ".[torch,lora]"
apiVersion: fedkeel.io/v1alpha1
kind: Federation
metadata:
  name: lora
spec:
  rounds: 3
  seed: 42
  learner:
    entrypoint: lora:build
    learningRate: 0.003
    config:
      model: distilbert/distilgpt2
      steps: 5
  collaborators:
    - name: site
      replicas: 2
