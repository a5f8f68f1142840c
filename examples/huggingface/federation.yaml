# A Hugging Face Trainer script.
apiVersion: fedkeel.io/v1alpha1
kind: Federation
metadata: {name: huggingface}
spec:
  rounds: 4
  learner:
    command: [python, train.py]
  collaborators:
    - {name: site, replicas: 2}
