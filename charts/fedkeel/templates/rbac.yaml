apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "fedkeel.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "fedkeel.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "fedkeel.name" . }}
  labels: {{- include "fedkeel.labels" . | nindent 4 }}
rules:
  - apiGroups: [fedkeel.io]
    resources: [federations]
    verbs: [get, list, watch]
  - apiGroups: [fedkeel.io]
    resources: [federations/status]
    verbs: [patch]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [list, watch, create, patch, delete]
  # It cannot list or change Secrets, and it cannot delete results.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, create]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, create, patch]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, create, delete]
  - apiGroups: [""]
    resources: [services]
    verbs: [get, create, patch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [get, create, patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "fedkeel.name" . }}
  labels: {{- include "fedkeel.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "fedkeel.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "fedkeel.name" . }}
    namespace: {{ .Release.Namespace | quote }}
