# One site's sensor is broken. The plain mean would end near 204; the rule ends near 5.
apiVersion: fedkeel.io/v1alpha1
kind: Federation
metadata:
  name: clipping
spec:
  rounds: 15
  learner:
    entrypoint: clipping:Centre
  collaborators:
    - {name: sound, replicas: 4, config: {centre: 5}}
    - {name: broken, config: {centre: 1000}}
  aggregation:
    method: Custom
    entrypoint: clipping:clipped_mean
