apiVersion: fedkeel.io/v1alpha1
kind: Federation
metadata:
  name: digits
spec:
  rounds: 20
  seed: 42
  learner:
    entrypoint: digits:build
    code:
      configMap: digits-code
    learningRate: 0.02
    config:
      batchSize: 32
      skew: 0.7 # the share of each digit's images that goes to one site; the rest is spread evenly
  collaborators:
    - name: site
      replicas: 4
  evaluation:
    best:
      metric: accuracy
  storage:
    size: 1Gi
