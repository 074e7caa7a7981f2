{{/* The Serve config: the file in configs/, listening on the pod's address, with the overrides. */}}
{{- define "kimi.serveConfig" -}}
{{- $text := .Files.Get (printf "configs/%s.yaml" .Values.config) }}
{{- if not $text }}{{ fail (printf "config: there is no configs/%s.yaml" .Values.config) }}{{ end }}
{{- $config := fromYaml $text }}
{{- $_ := set $config.http_options "host" "0.0.0.0" }}
{{- $application := first $config.applications }}
{{- $_ = mergeOverwrite $application.args (deepCopy .Values.args) }}
{{- $unused := deepCopy .Values.deployments }}
{{- range $application.deployments }}
{{- $_ = mergeOverwrite . (get $unused .name | default dict) }}
{{- $_ = unset $unused .name }}
{{- end }}
{{- if $unused }}{{ fail (printf "deployments: there is none named %s" (keys $unused | first)) }}{{ end }}
{{- toYaml $config }}
{{- end }}

{{- define "kimi.args" -}}
{{- (first (include "kimi.serveConfig" . | fromYaml).applications).args | toYaml }}
{{- end }}

{{- define "kimi.image" -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "kimi.apiKeySecret" }}{{ .Values.secrets.apiKeys | default (printf "%s-api-keys" .Release.Name) }}{{ end }}
{{- define "kimi.rayTokenSecret" }}{{ .Values.secrets.rayToken | default (printf "%s-ray-token" .Release.Name) }}{{ end }}
{{- define "kimi.claim" }}{{ .Values.modelVolume.existingClaim | default (printf "%s-models" .Release.Name) }}{{ end }}

{{/* The download Job writes MARKER.tokenizer and then MARKER.weights. */}}
{{- define "kimi.marker" }}/models/{{ (include "kimi.args" . | fromYaml).model | replace "/" "--" }}{{ end }}

{{- define "kimi.pod" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
enableServiceLinks: false
{{- with .Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end }}

{{- define "kimi.unprivileged" -}}
securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
{{- end }}

{{/* Serve's controller is started by the operator, so its settings must be in the pods. */}}
{{- define "kimi.rayEnv" -}}
{{- range $name, $value := (include "kimi.serveConfig" . | fromYaml).controller_options.runtime_env.env_vars }}
- {name: {{ $name }}, value: {{ quote $value }}}
{{- end }}
- {name: RAY_USAGE_STATS_ENABLED, value: "0"}
- {name: VLLM_NO_USAGE_STATS, value: "1"}
- {name: HF_HUB_CACHE, value: /models/hub}
- {name: HF_HUB_OFFLINE, value: "1"}
{{- end }}

{{/* Takes (list $ VALUES FILES-NEEDED). The container itself follows in the caller. */}}
{{- define "kimi.workerPod" -}}
{{- $ := index . 0 }}{{ $values := index . 1 }}{{ $needs := index . 2 -}}
{{ include "kimi.pod" $ }}
automountServiceAccountToken: false
terminationGracePeriodSeconds: {{ add $.Values.drainSeconds 30 }}
nodeSelector: {{ toJson $values.nodeSelector }}
tolerations: {{ toJson $values.tolerations }}
{{- if $.Values.modelVolume.download }}
initContainers:
  - name: wait-for-{{ $needs }}
    {{- include "kimi.image" $ | nindent 4 }}
    {{- include "kimi.unprivileged" $ | nindent 4 }}
    command: [bash, -c, 'until [ -e "$0" ]; do echo "waiting for $0"; sleep 15; done', "{{ include "kimi.marker" $ }}.{{ $needs }}"]
    resources: {requests: {cpu: 10m, memory: 32Mi}, limits: {memory: 64Mi}}
    volumeMounts: [{name: models, mountPath: /models, readOnly: true}]
{{- end }}
{{- end }}

{{/* Ray ends a node at once on SIGTERM. This has Serve move its replicas off first. */}}
{{- define "kimi.drain" -}}
lifecycle:
  preStop:
    exec:
      command:
        - bash
        - -c
        - >-
          ray drain-node --reason DRAIN_NODE_REASON_PREEMPTION --reason-message "pod deleted"
          --deadline-remaining-seconds {{ .Values.drainSeconds }} &&
          while grep -qsE '^ray::(ServeReplica|RayWorker)' /proc/[0-9]*/cmdline; do sleep 2; done
{{- end }}
