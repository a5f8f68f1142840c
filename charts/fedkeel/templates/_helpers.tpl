{{- define "fedkeel.name" -}}
{{ printf "%s-operator" .Release.Name }}
{{- end }}

{{/* Federations' NetworkPolicies admit the operator by the first two of these. */}}
{{- define "fedkeel.selector" -}}
app.kubernetes.io/name: fedkeel
app.kubernetes.io/component: operator
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "fedkeel.labels" -}}
{{ include "fedkeel.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes a list: the image's values, and the root. A first part with a dot or a port is a registry. */}}
{{- define "fedkeel.image" -}}
{{- $image := first . }}
{{- $repository := $image.repository }}
{{- with (last .).Values.imageRegistry }}
{{- $repository = printf "%s/%s" (trimSuffix "/" .) (regexReplaceAll "^(localhost|[^/]*[.:][^/]*)/" $repository "") }}
{{- end }}
{{- if $image.digest }}{{ $repository }}@{{ $image.digest }}
{{- else }}{{ $repository }}:{{ $image.tag | default (last .).Chart.AppVersion }}
{{- end }}
{{- end }}
