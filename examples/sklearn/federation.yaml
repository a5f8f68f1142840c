apiVersion: fedkeel.io/v1alpha1
kind: Federation
metadata:
  name: sklearn
spec:
  rounds: 20
  seed: 42
  learner:
    entrypoint: logistic:Logistic
    learningRate: 0.1
    config:
      alpha: 0.5 # lower gives each site fewer of the ten digits
  collaborators:
    - name: site
      replicas: 5
