{{- if .Values.userRoles.create }}
{{- range $namespace := .Values.watchNamespaces | default (list "") }}
{{- range $role := list "viewer" "editor" "inviter" "consortium-admin" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ ternary "ClusterRole" "Role" (empty $namespace) }}
metadata:
  name: {{ $.Release.Name }}-{{ $role }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels:
    {{- include "fedkeel.labels" $ | nindent 4 }}
    {{- if and $.Values.userRoles.aggregate (empty $namespace) (ne $role "inviter") }}
    rbac.authorization.k8s.io/aggregate-to-{{ get (dict "viewer" "view" "editor" "edit" "consortium-admin" "admin") $role }}: "true"
    {{- end }}
rules:
  - apiGroups: [fedkeel.io]
    resources: [consortiums, consortiums/status]
    verbs: [get, list, watch]
  {{- if has $role (list "inviter" "consortium-admin") }}
  - apiGroups: [fedkeel.io]
    resources: [invitations]
    verbs: [get, list, watch, create, delete]
  {{- end }}
  {{- if eq $role "consortium-admin" }}
  # Editing a Consortium can run any pod, through the gateway's podTemplate.
  - apiGroups: [fedkeel.io]
    resources: [consortiums]
    verbs: [create, update, patch, delete]
  {{- end }}
  {{- if ne $role "inviter" }}
  - apiGroups: [fedkeel.io]
    resources: [federations, federations/status]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [pods, pods/log, events]
    verbs: [get, list, watch]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get, list, watch]
  {{- end }}
  {{- if eq $role "editor" }}
  # Deleting a Job that has failed is how to try it again.
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [delete]
  # For the learner's code.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: [fedkeel.io]
    resources: [federations]
    verbs: [create, update, patch, delete]
  # For `kubectl fedkeel fetch` and `delete-run`. Creating a Federation can run any pod already.
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, delete]
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, list, watch, delete]
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
