# Replaces the registry of both images, for example registry.example.org:5000. So does global.imageRegistry.
imageRegistry: ""

# The operator's image, and the default of aggregators and gateways. An empty tag means the chart's appVersion.
# A digest (sha256:...) takes the tag's place.
image:
  repository: localhost/fedkeel
  tag: ""
  digest: ""
  # For both images, wherever they run. Empty means Kubernetes' default.
  pullPolicy: ""

# The collaborators' default image.
torchImage:
  repository: localhost/fedkeel-torch
  tag: ""
  digest: ""

# A list of {name: ...}, for the operator and for every Federation in whose namespace the Secret exists.
imagePullSecrets: []

# Empty: watch every namespace. Otherwise only these, with Roles alone; crd.install still needs cluster rights.
watchNamespaces: []

# A podTemplate overrides these, and a request of its own lifts the default limit.
defaultResources:
  aggregator:
    requests: {cpu: 100m, memory: 512Mi}
  collaborator:
    requests: {cpu: 100m, memory: 256Mi}
  gateway:
    requests: {cpu: 100m, memory: 256Mi}

# Leaves user and group IDs out of every pod, so that OpenShift's restricted-v2 can assign them.
openShift: false

networkPolicy:
  # Two for each Federation. Nothing reaches its sites, and only they and the operator reach its aggregator.
  # One for each Consortium. Only the operator reaches its gateway's control port.
  enabled: true
  # Sites in the cluster may then reach only their aggregator and DNS.
  limitSiteEgress: false

# text or json, for the operator and the Federations' pods.
logFormat: text

# How long a finished aggregator goes on serving metrics. Keep it above the scrape interval.
lingerSeconds: 45

crd:
  # false if you apply crds/ yourself. The CRDs are upgraded with the chart, and survive uninstall.
  install: true

userRoles:
  # RELEASE-viewer, RELEASE-editor, RELEASE-inviter and RELEASE-consortium-admin.
  create: true
  # Adds all but the inviter to the built-in view, edit and admin roles. Only when every namespace is watched.
  aggregate: false

monitoring:
  # These two need the Prometheus Operator's CRDs.
  podMonitor:
    enabled: false
    interval: 15s
  alerts:
    enabled: false
    # How long a run may go without a commit. Keep it above your longest round.
    stalledSeconds: 3600
  # A ConfigMap that Grafana's sidecar picks up.
  dashboard:
    enabled: false
  # On all three. kube-prometheus-stack selects by {release: ITS-RELEASE-NAME}.
  labels: {}

# Of the operator's own pod.
resources:
  requests:
    cpu: 50m
    memory: 192Mi
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
podLabels: {}
podAnnotations: {}
# These two are merged into settings that pass the restricted Pod Security level.
podSecurityContext: {}
securityContext: {}
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

serviceAccount:
  # false if you make it yourself. The chart still gives it its role.
  create: true
  # Default: RELEASE-operator.
  name: ""
  annotations: {}
