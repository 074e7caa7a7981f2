{{- include "kimi.checkArgs" . }}
{{- if not (regexMatch "^[a-z][-a-z0-9]{0,39}$" .Release.Name) }}
{{- fail "KubeRay needs a release name of at most 40 letters, digits and dashes, starting with a letter" }}
{{- end }}
{{- $config := include "kimi.serveConfig" . | fromYaml }}
{{- $cluster := include "kimi.cluster" . | fromYaml }}
{{- $cpu := first $cluster.workerGroupSpecs }}{{ $gpu := last $cluster.workerGroupSpecs }}
{{- /* KubeRay overlooks a change of tolerations, but not of this annotation. */}}
{{- $digest := toJson $cluster | sha256sum }}
{{- $_ := merge $cluster.headGroupSpec.template.metadata (dict "annotations" (dict "kimi-serve/cluster" $digest)) }}
{{- $_ = set $cpu "minReplicas" .Values.cpu.minReplicas }}{{ $_ = set $cpu "maxReplicas" .Values.cpu.maxReplicas }}
{{- /* It never changes a running cluster's bounds, so Serve's numbers of replicas alone limit these pods. */}}
{{- $_ = set $gpu "minReplicas" 0 }}{{ $_ = set $gpu "maxReplicas" 1000 }}
{{- $_ = set $gpu "replicas" (include "kimi.gpuUnits" . | fromJson).min }}
{{- include "kimi.followRunningRelease" (list . $config $digest) }}
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: {{ .Release.Name }}
spec:
  serveConfigV2: |
    {{- toYaml $config | nindent 4 }}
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
    {{- toYaml $cluster | nindent 4 }}
