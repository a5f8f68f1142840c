kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
name: fedkeel
nodes:
  - role: control-plane
    kubeadmConfigPatches:
      - |
        kind: InitConfiguration
        nodeRegistration: {taints: []}
  # Only pods that tolerate its taint run here, so a test may kill it while others go on.
  - role: worker
    labels: {fedkeel.io/test: worker}
    kubeadmConfigPatches:
      - |
        kind: JoinConfiguration
        nodeRegistration:
          taints: [{key: fedkeel.io/test, value: worker, effect: NoSchedule}]
