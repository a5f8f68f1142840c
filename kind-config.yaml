kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
name: fedkeel
nodes:
  - role: control-plane
