apiVersion: fedkeel.io/v1alpha1
kind: Federation
metadata:
  name: newton
spec:
  workflow: {type: Custom, entrypoint: "newton:fit"}
  rounds: 25 # the run fails if the fit has not converged by then
  learner:
    entrypoint: newton:Hospital
    config:
      # The four processed.*.data files from https://archive.ics.uci.edu/dataset/45/heart+disease.
      # A relative path starts at this file's folder.
      folder: data
  collaborators:
    - name: cleveland
    - name: hungarian
    - name: switzerland
    - name: va
