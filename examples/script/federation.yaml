# train.py is plain.py with six more lines.
apiVersion: fedkeel.io/v1alpha1
kind: Federation
metadata: {name: script}
spec:
  rounds: 5
  learner:
    command: [python, train.py, --share=$(FEDKEEL_SITE_INDEX), --shares=$(FEDKEEL_SITE_COUNT)]
  collaborators:
    - {name: site, replicas: 2}
