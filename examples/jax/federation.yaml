# A JAX script, whose model is a nested dict.
apiVersion: fedkeel.io/v1alpha1
kind: Federation
metadata: {name: jax}
spec:
  rounds: 10
  learner:
    command: [python, train.py]
  collaborators:
    - {name: site, replicas: 2}
