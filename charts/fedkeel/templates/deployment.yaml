{{- $image := include "fedkeel.image" (list .Values.image .) }}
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
      labels: {{- include "fedkeel.labels" . | nindent 8 }}
    spec:
      serviceAccountName: {{ include "fedkeel.name" . }}
      imagePullSecrets: {{- toYaml .Values.imagePullSecrets | nindent 8 }}
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: operator
          image: {{ $image | quote }}
          command: [python, -m, fedkeel_operator.controller]
          args:
            - --aggregator-image={{ $image }}
            - --collaborator-image={{ include "fedkeel.image" (list .Values.torchImage .) }}
            - --linger-seconds={{ int .Values.lingerSeconds }}
            - --liveness=http://0.0.0.0:8080/healthz
            - {{ printf "--resources=%s" (toJson (.Values.defaultResources | default dict)) | quote }}
            {{- range .Values.watchNamespaces }}
            - --namespace={{ . }}
            {{- end }}
            {{- range .Values.imagePullSecrets }}
            - {{ printf "--pull-secret=%s" .name | quote }}
            {{- end }}
          env:
            - name: FEDKEEL_LOG_FORMAT
              value: {{ .Values.logFormat | default "text" | quote }}
            # Without it kopf looks up the user's name, which an arbitrary UID does not have.
            - name: POD_ID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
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
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: tmp
          emptyDir: {}
