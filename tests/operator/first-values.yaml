image:
  repository: localhost/fedkeel
  tag: ""
torchImage:
  repository: localhost/fedkeel-torch
  tag: ""
imagePullSecrets: []
lingerSeconds: 45
crd:
  install: true
resources:
  requests:
    cpu: 50m
    memory: 192Mi
nodeSelector: {}
tolerations: []
