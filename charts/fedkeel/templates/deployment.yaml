{{- $image := include "fedkeel.image" (list .Values.image .) }}
{{- $pullSecrets := include "fedkeel.pullSecrets" . | fromJsonArray }}
{{- $hasPolicies := dig "networkPolicy" "enabled" true .Values.AsMap }}
{{- $limitsEgress := dig "networkPolicy" "limitSiteEgress" false .Values.AsMap }}
{{- if and $limitsEgress (not $hasPolicies) }}
{{- fail "networkPolicy.limitSiteEgress needs networkPolicy.enabled; set both, or neither" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "fedkeel.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "fedkeel.labels" . | nindent 4 }}
spec:
  # There is no leader election, so two must never run at once. Training goes on while none does.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels: {{- include "fedkeel.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "fedkeel.labels" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "fedkeel.serviceAccount" . }}
      {{- with $pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.affinity }}
      affinity: {{- toYaml . | nindent 8 }}
      {{- end }}
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      tolerations: {{- include "fedkeel.tolerations" . | nindent 8 }}
      {{- $restricted := dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault") }}
      securityContext: {{- mergeOverwrite $restricted (.Values.podSecurityContext | default dict) | toYaml | nindent 8 }}
      containers:
        - name: operator
          image: {{ $image | quote }}
          {{- with .Values.image.pullPolicy }}
          imagePullPolicy: {{ . }}
          {{- end }}
          command: [python, -m, fedkeel_operator.controller]
          args:
            - --aggregator-image={{ $image }}
            - --collaborator-image={{ include "fedkeel.image" (list .Values.torchImage .) }}
            - --linger-seconds={{ int .Values.lingerSeconds }}
            # With no host, the operator listens on IPv4 and on IPv6, or on the one that the pod has.
            - --liveness=http://:8080/healthz
            - {{ printf "--resources=%s" (toJson (.Values.defaultResources | default dict)) | quote }}
            {{- range .Values.watchNamespaces }}
            - --namespace={{ . }}
            {{- end }}
            {{- range $pullSecrets }}
            - {{ printf "--pull-secret=%s" . | quote }}
            {{- end }}
            {{- with .Values.image.pullPolicy }}
            - --pull-policy={{ . }}
            {{- end }}
            {{- if .Values.openShift }}
            - --openshift
            {{- end }}
            {{- if $limitsEgress }}
            - --isolation=egress
            {{- else if not $hasPolicies }}
            - --isolation=none
            {{- end }}
          env:
            - name: FEDKEEL_LOG_FORMAT
              value: {{ .Values.logFormat | default "text" | quote }}
            # Without it kopf looks up the user's name, which an arbitrary UID does not have.
            - name: POD_ID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: health
              containerPort: 8080
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 2
            failureThreshold: 90
          # It fails once the operator has been unable to list Federations for a minute.
          readinessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 10
            periodSeconds: 20
          resources: {{- toYaml .Values.resources | nindent 12 }}
          {{- $confined := dict "allowPrivilegeEscalation" false "readOnlyRootFilesystem" true "capabilities" (dict "drop" (list "ALL")) }}
          securityContext: {{- mergeOverwrite $confined (.Values.securityContext | default dict) | toYaml | nindent 12 }}
          volumeMounts:
            - name: tmp
              mountPath: /tmp
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: tmp
          emptyDir: {}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
