{{- define "fedkeel.name" -}}
{{ printf "%s-operator" .Release.Name }}
{{- end }}

{{- define "fedkeel.serviceAccount" -}}
{{ (.Values.serviceAccount).name | default (include "fedkeel.name" .) | quote }}
{{- end }}

{{/* The names of the pull secrets, as JSON. A parent chart may give them as plain names. */}}
{{- define "fedkeel.pullSecrets" -}}
{{- $names := list }}
{{- range concat (.Values.imagePullSecrets | default list) ((.Values.global).imagePullSecrets | default list) }}
{{- if kindIs "string" . }}{{ $names = append $names . }}{{ else }}{{ $names = append $names .name }}{{ end }}
{{- end }}
{{- uniq $names | toJson }}
{{- end }}

{{/* Kubernetes would leave the operator on a dead node for five minutes, in which no Federation is reconciled. */}}
{{- define "fedkeel.tolerations" -}}
{{- $all := .Values.tolerations | default list }}
{{- $keys := list }}
{{- range $all }}{{ $keys = append $keys .key }}{{ end }}
{{- range list "node.kubernetes.io/not-ready" "node.kubernetes.io/unreachable" }}
{{- if not (has . $keys) }}
{{- $all = append $all (dict "key" . "operator" "Exists" "effect" "NoExecute" "tolerationSeconds" 15) }}
{{- end }}
{{- end }}
{{- toYaml $all }}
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
{{- with (last .).Values.imageRegistry | default ((last .).Values.global).imageRegistry }}
{{- $repository = printf "%s/%s" (trimSuffix "/" .) (regexReplaceAll "^(localhost|[^/]*[.:][^/]*)/" $repository "") }}
{{- end }}
{{- if $image.digest }}{{ $repository }}@{{ $image.digest }}
{{- else }}{{ $repository }}:{{ $image.tag | default (last .).Chart.AppVersion }}
{{- end }}
{{- end }}
