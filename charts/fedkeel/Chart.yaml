apiVersion: v2
name: fedkeel
description: An operator that turns Federation resources into federated learning runs
type: application
version: 0.1.0
appVersion: 0.1.0
# Pod failure policies for Jobs are stable from 1.31.
kubeVersion: ">=1.31.0-0"
