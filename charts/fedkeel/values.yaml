# The operator's image, and the aggregators' default. An empty tag means the chart's appVersion.
image:
  repository: localhost/fedkeel
  tag: ""

# The collaborators' default image.
torchImage:
  repository: localhost/fedkeel-torch
  tag: ""

# For the operator's own pod. A Federation names its own in its podTemplates.
imagePullSecrets: []

# How long a finished aggregator goes on serving metrics. Keep it above the scrape interval.
lingerSeconds: 45

crd:
  # false if you apply crds/ yourself. The CRD is upgraded with the chart, and survives uninstall.
  install: true

resources:
  requests:
    cpu: 50m
    memory: 192Mi
nodeSelector: {}
tolerations: []
