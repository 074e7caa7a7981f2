{{- $verify := .Values.verify }}
{{- $variables := dict }}
{{- if not .Values.allowAnonymous }}{{ $_ := set $variables "KIMI_API_KEYS" (include "kimi.apiKeys" . | fromJson) }}{{ end }}
{{- if $verify.gpu }}{{ $_ := set $variables "SERVE_CONFIG" (include "kimi.serveConfig" .) }}{{ end }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ .Release.Name }}-verify
  {{- $group := deepCopy (pick .Values.cpu "podLabels" "podAnnotations") }}
  {{- $_ := set $group "podAnnotations" (merge (dict "helm.sh/hook" "test") ($group.podAnnotations | default dict)) }}
  {{- include "kimi.podMetadata" (list $group (dict "kimi-serve/verify" .Release.Name)) | nindent 2 }}
spec:
  {{- include "kimi.taskPod" . | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: verify
      {{- include "kimi.image" . | nindent 6 }}
      {{- include "kimi.unprivileged" . | nindent 6 }}
      command:
        - bash
        - -ec
        - |
          export KIMI_API_KEY=${KIMI_API_KEYS%%,*}
          {{- if $verify.gpu }}
          printf '%s\n' "$SERVE_CONFIG" >config.yaml
          {{- end }}
          exec kimi-serve verify "$@"
        - verify
      args:
        - http://{{ .Release.Name }}-api:8000
        - --wait=600
        {{- with $verify.gpu }}
        - --config=config.yaml
        - {{ print "--gpu=" . | quote }}
        {{- end }}
        {{- range $verify.extraArgs }}
        - {{ quote . }}
        {{- end }}
      {{- if $variables }}
      {{- include "kimi.env" (list $variables) | nindent 6 }}
      {{- end }}
      resources: {requests: {cpu: 500m, memory: 512Mi}, limits: {memory: 2Gi}}
