apiVersion: fedkeel.io/v1alpha1
kind: Federation
metadata:
  name: heart
spec:
  rounds: 15
  seed: 42
  learner:
    entrypoint: heart:build
    learningRate: 0.003162
    config:
      # The four processed.*.data files from https://archive.ics.uci.edu/dataset/45/heart+disease.
      # A relative path starts at this file's folder.
      folder: data
  collaborators:
    - name: cleveland
    - name: hungarian
    - name: switzerland
    - name: va
  aggregation:
    optimizer: {name: Yogi, learningRate: 0.01, beta1: 0.9, beta2: 0.999, tau: 1.0e-8}
  evaluation:
    crossSite: true
