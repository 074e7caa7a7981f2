{{- define "kimi.downloadPod" -}}
{{- $volume := .Values.modelVolume }}
{{- $variables := dict "HF_HUB_CACHE" "/models/hub" "HF_HUB_DISABLE_UPDATE_CHECK" "1" "HF_HUB_DISABLE_TELEMETRY" "1" }}
{{- with $volume.hubEndpoint }}{{ $_ := set $variables "HF_ENDPOINT" . }}{{ end }}
{{- with $volume.proxy }}{{ $_ := merge $variables (dict "HTTP_PROXY" . "HTTPS_PROXY" .) }}{{ end }}
{{- with .Values.secrets.hubToken }}
{{- $_ := set $variables "HF_TOKEN" (dict "valueFrom" (dict "secretKeyRef" (dict "name" . "key" "token"))) }}
{{- end -}}
metadata:
  {{- include "kimi.podMetadata" (list .Values.cpu (dict "kimi-serve/download" .Release.Name)) | nindent 2 }}
spec:
  {{- include "kimi.taskPod" . | nindent 2 }}
  restartPolicy: OnFailure
  initContainers:
    # The server's own rules, before hours of download.
    - name: check
      {{- include "kimi.image" . | nindent 6 }}
      {{- include "kimi.unprivileged" . | nindent 6 }}
      command: [bash, -ec, 'exec kimi-serve check <(printenv SERVE_CONFIG) "$@"', check]
      args: [--gpus-per-node={{ .Values.gpu.perNode }}]
      {{- include "kimi.env" (list (omit $variables "HF_HUB_CACHE") $volume.env (dict "SERVE_CONFIG" (include "kimi.serveConfig" .))) | nindent 6 }}
      resources: {requests: {cpu: "1", memory: 4Gi}, limits: {memory: 8Gi}}
      volumeMounts:
        - {name: models, mountPath: /models, readOnly: true}
        {{- include "kimi.items" .Values.cpu.extraVolumeMounts | nindent 8 }}
  containers:
    - name: download
      {{- include "kimi.image" . | nindent 6 }}
      {{- include "kimi.unprivileged" . | nindent 6 }}
      command:
        - bash
        - -euc
        - |
          {{- .Files.Get "files/download.sh" | trim | nindent 10 }}
        - download
      args:
        {{- range include "kimi.downloads" . | fromJsonArray }}
        {{- list .files .name .revision .marker | toYaml | nindent 8 }}
        {{- end }}
      {{- include "kimi.env" (list $variables $volume.env) | nindent 6 }}
      resources: {requests: {cpu: "2", memory: 8Gi}, limits: {memory: 16Gi}}
      volumeMounts:
        - {name: models, mountPath: /models}
        {{- include "kimi.items" .Values.cpu.extraVolumeMounts | nindent 8 }}
  volumes:
    - {name: models, persistentVolumeClaim: {claimName: {{ include "kimi.claim" . }}}}
    {{- include "kimi.items" .Values.cpu.extraVolumes | nindent 4 }}
{{- end }}

{{- if not .Values.modelVolume.existingClaim }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "kimi.claim" . }}
  annotations: {helm.sh/resource-policy: keep}  # so that an uninstall keeps the weights
spec:
  accessModes: [ReadWriteMany]
  {{- with .Values.modelVolume.storageClassName }}
  storageClassName: {{ . }}
  {{- end }}
  resources: {requests: {storage: {{ .Values.modelVolume.size }}}}
{{- end }}
{{- if .Values.modelVolume.download }}
{{- $pod := include "kimi.downloadPod" . }}
---
apiVersion: batch/v1
kind: Job
metadata:
  # A Job's pod cannot be edited, so each change to it gives a Job of another name.
  name: {{ .Release.Name }}-download-{{ sha256sum $pod | trunc 8 }}
spec:
  backoffLimit: 20
  template:
    {{- $pod | nindent 4 }}
{{- end }}
