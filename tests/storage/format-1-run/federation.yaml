# Each folder holds this run after 2 rounds; the state files in `plain-headers` have no `headerCrc32`.
# `expected.safetensors` is the model of an unbroken run of all 4.
apiVersion: fedkeel.io/v1alpha1
kind: Federation
metadata: {name: kept}
spec:
  rounds: 4
  learner: {entrypoint: "kept:Kept", optimizerState: ContinueLocal, localTensors: [own]}
  collaborators: [{name: s, replicas: 2}]
  aggregation: {optimizer: {name: Yogi, learningRate: 0.5}}
  compression: {upload: {codec: STC, keep: 0.5}, download: {codec: STC, keep: 0.5}}
  evaluation: {crossSite: true}
