{{- if not .Values.modelVolume.existingClaim }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "kimi.claim" . }}
  annotations: {helm.sh/resource-policy: keep}  # hours of download outlive an uninstall
spec:
  accessModes: [ReadWriteMany]
  {{- with .Values.modelVolume.storageClassName }}
  storageClassName: {{ . }}
  {{- end }}
  resources: {requests: {storage: {{ .Values.modelVolume.size }}}}
{{- end }}
{{- if .Values.modelVolume.download }}
{{- $model := (include "kimi.args" . | fromYaml).model }}
---
apiVersion: batch/v1
kind: Job
metadata:
  # A Job cannot be edited, so a change to what it runs gives a new one.
  name: {{ .Release.Name }}-download-{{ list $model .Values.image .Values.secrets .Values.modelVolume .Values.cpu .Chart.Version | toJson | sha256sum | trunc 8 }}
spec:
  backoffLimit: 20
  template:
    spec:
      {{- include "kimi.pod" . | nindent 6 }}
      restartPolicy: OnFailure
      automountServiceAccountToken: false
      nodeSelector: {{ toJson .Values.cpu.nodeSelector }}
      tolerations: {{ toJson .Values.cpu.tolerations }}
      containers:
        - name: download
          {{- include "kimi.image" . | nindent 10 }}
          {{- include "kimi.unprivileged" . | nindent 10 }}
          command:
            - bash
            - -euc
            - |
              # Files that are already whole are skipped, so a retry resumes.
              [ -e "$MARKER.weights" ] && exit
              hf download "$MODEL" --include tiktoken.model --include 'tokenizer*'
              touch "$MARKER.tokenizer"
              hf download "$MODEL"
              touch "$MARKER.weights"
          env:
            - {name: MODEL, value: {{ quote $model }}}
            - {name: MARKER, value: {{ include "kimi.marker" . | quote }}}
            - {name: HF_HUB_CACHE, value: /models/hub}
            {{- with .Values.secrets.hubToken }}
            - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: {{ . }}, key: token}}}
            {{- end }}
          resources: {requests: {cpu: "2", memory: 8Gi}, limits: {memory: 16Gi}}
          volumeMounts: [{name: models, mountPath: /models}]
      volumes:
        - {name: models, persistentVolumeClaim: {claimName: {{ include "kimi.claim" . }}}}
{{- end }}
