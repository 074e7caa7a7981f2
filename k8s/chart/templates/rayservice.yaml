{{- include "kimi.checkArgs" . }}
{{- if not (regexMatch "^[a-z][-a-z0-9]{0,39}$" .Release.Name) }}
{{- fail "KubeRay needs a release name of at most 40 letters, digits and dashes, starting with a letter" }}
{{- end }}
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: {{ .Release.Name }}
spec:
  serveConfigV2: |
    {{- include "kimi.serveConfig" . | nindent 4 }}
  excludeHeadPodFromServeSvc: true
  upgradeStrategy: {type: {{ .Values.upgradeStrategy }}}
  rayClusterDeletionDelaySeconds: {{ int .Values.drainSeconds }}
  serveService:
    metadata:
      name: {{ .Release.Name }}-api
      annotations: {{ toJson .Values.service.annotations }}
    spec:
      type: {{ .Values.service.type }}
      # By name, which leaves the GPU pods out. A stream through a GPU pod's HAProxy would die
      # with that pod, where failover cannot resume it.
      ports: [{name: serve, port: 8000, targetPort: serve}]
  rayClusterConfig:
    rayVersion: {{ quote .Values.rayVersion }}
    authOptions: {mode: token, secretName: {{ include "kimi.rayTokenSecret" . }}}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
      {{- include "kimi.unprivileged" . | nindent 6 }}
      env:
        # The autoscaler replaces a pod that has not joined Ray in this time. Its default is an hour.
        - name: RAY_AUTOSCALER_RECONCILE_ALLOCATE_STATUS_TIMEOUT_S
          value: {{ .Values.modelVolume.waitSeconds | int | quote }}
    {{- with .Values.head.faultTolerance }}
    {{- if .redisAddress }}
    gcsFaultToleranceOptions:
      redisAddress: {{ quote .redisAddress }}
      {{- if .passwordSecret }}
      redisPassword: {valueFrom: {secretKeyRef: {name: {{ .passwordSecret }}, key: password}}}
      {{- end }}
    {{- end }}
    {{- end }}
    headGroupSpec:
      {{- include "kimi.headGroup" . | nindent 6 }}
    workerGroupSpecs:
      - {{ include "kimi.cpuGroup" . | indent 8 | trim }}
      - {{ include "kimi.gpuGroup" . | indent 8 | trim }}
