{{- /* With --reuse-values, a value that an earlier chart lacked has no default. */}}
{{- if dig "serviceAccount" "create" true .Values.AsMap }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "fedkeel.serviceAccount" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "fedkeel.labels" . | nindent 4 }}
  {{- with (.Values.serviceAccount).annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- range $namespace := .Values.watchNamespaces | default (list "") }}
{{- $kind := ternary "ClusterRole" "Role" (empty $namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ include "fedkeel.name" $ }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "fedkeel.labels" $ | nindent 4 }}
rules:
  - apiGroups: [fedkeel.io]
    resources: [federations, consortiums]
    verbs: [get, list, watch]
  - apiGroups: [fedkeel.io]
    resources: [federations/status, consortiums/status, invitations/status]
    verbs: [patch]
  # It deletes an Invitation that has expired or has been revoked.
  - apiGroups: [fedkeel.io]
    resources: [invitations]
    verbs: [list, watch, delete]
  # For a consortium's gateway.
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get, create, patch]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [list, watch, create, delete]
  # It patches a pod's Secret to replace the certificate in it, and a consortium's roster.
  # It cannot list or delete Secrets.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, create, patch]
  # It deletes no claim. Some clusters ask for that right before an owner is changed, as reclaimPolicy does.
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, list, create, patch, delete]
  - apiGroups: [""]
    resources: [configmaps, services]
    verbs: [get, create, patch, delete]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [get, create, patch, delete]
  # It notes a pod's image on it, ends one that a sidecar keeps alive, and keeps one that failed for its log.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, patch, delete]
  {{- if empty $namespace }}
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
  {{- end }}
  - apiGroups: [""]
    resources: [events]
    verbs: [create, list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ include "fedkeel.name" $ }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "fedkeel.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ include "fedkeel.name" $ }}
subjects:
  - kind: ServiceAccount
    name: {{ include "fedkeel.serviceAccount" $ }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
