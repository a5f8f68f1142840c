# Each site trains in two processes. Add --fsdp to shard the model between them.
apiVersion: fedkeel.io/v1alpha1
kind: Federation
metadata: {name: distributed}
spec:
  rounds: 5
  learner:
    command: [torchrun, --nproc-per-node=2, train.py]
  collaborators:
    - {name: site, replicas: 2}
