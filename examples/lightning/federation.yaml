# A Lightning script.
apiVersion: fedkeel.io/v1alpha1
kind: Federation
metadata: {name: lightning}
spec:
  rounds: 5
  learner:
    command: [python, train.py]
  collaborators:
    - {name: site, replicas: 2}
