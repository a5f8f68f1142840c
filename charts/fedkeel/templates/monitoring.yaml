{{- define "fedkeel.monitoringMetadata" -}}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "fedkeel.labels" . | nindent 2 }}
  {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}
{{- with .Values.monitoring }}
{{- if (.podMonitor).enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "fedkeel.name" $ }}
  {{- include "fedkeel.monitoringMetadata" $ | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "fedkeel.selector" $ | nindent 6 }}
  podMetricsEndpoints:
    - port: health
      interval: {{ .podMonitor.interval | default "15s" }}
      # The label `namespace` is the Federation's, not the operator's.
      honorLabels: true
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $.Release.Name }}-aggregators
  {{- include "fedkeel.monitoringMetadata" $ | nindent 2 }}
spec:
  namespaceSelector:
    {{- if $.Values.watchNamespaces }}
    matchNames: {{ toJson $.Values.watchNamespaces }}
    {{- else }}
    any: true
    {{- end }}
  selector:
    matchLabels:
      app.kubernetes.io/name: fedkeel
      app.kubernetes.io/component: aggregator
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .podMonitor.interval | default "15s" }}
{{- end }}
{{- if (.alerts).enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $.Release.Name }}-alerts
  {{- include "fedkeel.monitoringMetadata" $ | nindent 2 }}
spec: {{- $.Files.Get "files/alerts.yaml" | replace "STALLED_SECONDS" (toString (int (.alerts.stalledSeconds | default 3600))) | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if (.dashboard).enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $.Release.Name }}-dashboard
  {{- include "fedkeel.monitoringMetadata" $ | nindent 2 }}
    grafana_dashboard: "1"
data:
  fedkeel.json: {{ $.Files.Get "files/dashboard.json" | quote }}
{{- end }}
{{- end }}
