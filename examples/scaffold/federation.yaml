apiVersion: fedkeel.io/v1alpha1
kind: Federation
metadata:
  name: scaffold
spec:
  workflow: {type: Custom, entrypoint: "scaffold:scaffold"}
  seed: 42
  learner:
    entrypoint: scaffold:Digits
    learningRate: 0.2
    stateStorage: {} # on a cluster, each site's c_i outlives its pod
    config:
      rounds: 40
      steps: 50
      weightDecay: 0.01
      alpha: 0.1 # lower gives each site fewer of the ten digits
  collaborators:
    - name: site
      replicas: 5
