{{/* The Ray cluster and its three groups of pods, without their numbers. */}}

{{- define "kimi.cluster" -}}
rayVersion: {{ quote .Values.rayVersion }}
authOptions: {mode: token, secretName: {{ include "kimi.rayTokenSecret" . }}}
enableInTreeAutoscaling: true
autoscalerOptions:
  version: v2
  idleTimeoutSeconds: 300
  {{- include "kimi.unprivileged" . | nindent 2 }}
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
  {{- include "kimi.headGroup" . | nindent 2 }}
workerGroupSpecs:
  - {{ include "kimi.cpuGroup" . | indent 4 | trim }}
  - {{ include "kimi.gpuGroup" . | indent 4 | trim }}
{{- end }}

{{- define "kimi.headGroup" -}}
{{- $head := .Values.head -}}
rayStartParams: {num-cpus: "0", num-gpus: "0"}
template:
  metadata:
    {{- include "kimi.podMetadata" (list $head (dict "kimi-serve/release" .Release.Name "kimi-serve/group" "head")) | nindent 4 }}
  spec:
    {{- include "kimi.pod" (list . $head) | nindent 4 }}
    containers:
      - name: ray
        {{- include "kimi.image" . | nindent 8 }}
        {{- include "kimi.unprivileged" . | nindent 8 }}
        {{- include "kimi.env" (list (include "kimi.rayVariables" . | fromYaml) $head.env) | nindent 8 }}
        ports:
          - {name: gcs-server, containerPort: 6379}
          - {name: dashboard, containerPort: 8265}
          - {name: serve, containerPort: 8000}
          - {name: metrics, containerPort: 8080}
        resources: {requests: {{ toJson $head.resources }}, limits: {memory: {{ $head.resources.memory }}}}
        volumeMounts: {{ $head.extraVolumeMounts | default list | toJson }}
    volumes: {{ $head.extraVolumes | default list | toJson }}
{{- end }}

{{- define "kimi.cpuGroup" -}}
{{- $cpu := .Values.cpu }}
{{- if gt (int $cpu.minReplicas) (int $cpu.maxReplicas) }}{{ fail "cpu.minReplicas is greater than cpu.maxReplicas" }}{{ end }}
{{- $labels := dict "kimi-serve/release" .Release.Name "kimi-serve/group" "cpu" }}
{{- $downloads := list }}
{{- range include "kimi.downloads" . | fromJsonArray }}{{ if .forCpu }}{{ $downloads = append $downloads . }}{{ end }}{{ end }}
{{- $keys := dict }}
{{- if not .Values.allowAnonymous }}{{ $_ := set $keys "KIMI_API_KEYS" (include "kimi.apiKeys" . | fromJson) }}{{ end }}
{{- if .Values.secrets.keysFile }}
{{- if .Values.allowAnonymous }}{{ fail "secrets.keysFile contradicts allowAnonymous" }}{{ end }}
{{- $_ := set $keys "KIMI_API_KEYS_FILE" "/etc/kimi-serve/keys/keys.yaml" }}
{{- end -}}
groupName: cpu
rayStartParams: {num-cpus: {{ quote $cpu.cores }}, num-gpus: "0", object-store-memory: "536870912"}
template:
  metadata:
    {{- include "kimi.podMetadata" (list $cpu $labels) | nindent 4 }}
  spec:
    {{- include "kimi.workerPod" (list . $cpu $downloads "" .Values.drainSeconds) | nindent 4 }}
    {{- if not $cpu.topologySpreadConstraints }}
    topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
        labelSelector: {matchLabels: {{ toJson $labels }}}
    {{- end }}
    containers:
      - name: ray
        {{- include "kimi.image" . | nindent 8 }}
        {{- include "kimi.unprivileged" . | nindent 8 }}
        {{- include "kimi.stopHook" .Values.drainSeconds | nindent 8 }}
        {{- include "kimi.env" (list (include "kimi.rayVariables" . | fromYaml) $keys (include "kimi.storeVariables" . | fromYaml) $cpu.env) | nindent 8 }}
        ports: [{name: serve, containerPort: 8000}, {name: metrics, containerPort: 8080}]
        resources:
          requests: {cpu: {{ quote $cpu.cores }}, memory: {{ $cpu.memory }}}
          limits: {memory: {{ $cpu.memory }}}
        volumeMounts:
          - {name: models, mountPath: /models, readOnly: true}
          {{- if .Values.secrets.keysFile }}
          # The whole folder: the kubelet never updates a subPath.
          - {name: keys-file, mountPath: /etc/kimi-serve/keys, readOnly: true}
          {{- end }}
          {{- include "kimi.items" $cpu.extraVolumeMounts | nindent 10 }}
    volumes:
      - {name: models, persistentVolumeClaim: {claimName: {{ include "kimi.claim" . }}, readOnly: true}}
      {{- with .Values.secrets.keysFile }}
      - {name: keys-file, secret: {secretName: {{ quote . }}, items: [{key: keys.yaml, path: keys.yaml}]}}
      {{- end }}
      {{- include "kimi.items" $cpu.extraVolumes | nindent 6 }}
{{- end }}

{{- define "kimi.gpuGroup" -}}
{{- $gpu := .Values.gpu }}
{{- $units := include "kimi.gpuUnits" . | fromJson }}{{ $gpus := int $units.gpus }}{{ $hosts := int $units.hosts }}
{{- $stopSeconds := add .Values.drainSeconds ($gpu.loadSeconds | default 1800) }}
{{- $memory := include "kimi.gpuMemory" . | fromJson }}
{{- $devices := dict $gpu.resourceName (div $gpus $hosts) }}
{{- if $gpu.rdma.enabled }}{{ $_ := set $devices $gpu.rdma.resourceName $gpu.rdma.count }}{{ end }}
{{- $isRoot := and $gpu.rdma.enabled $gpu.rdma.runAsRoot }}

{{- $variables := dict "VLLM_ENGINE_READY_TIMEOUT_S" "7200" "VLLM_HOST_IP" (dict "valueFrom" (dict "fieldRef" (dict "fieldPath" "status.podIP"))) }}
{{- /* A volume that the chart does not fill may be read-only. */}}
{{- $volume := .Values.modelVolume }}{{ $cache := "" }}
{{- if kindIs "bool" $volume.compileCache | ternary $volume.compileCache $volume.download }}
{{- $cache = print "compile-cache/" ($isRoot | empty | ternary "user" "root") }}
{{- range $name, $folder := dict "VLLM_CACHE_ROOT" "vllm" "FLASHINFER_WORKSPACE_BASE" "flashinfer" "TRITON_HOME" "triton" "TILELANG_CACHE_DIR" "tilelang" "CUTE_DSL_CACHE_DIR" "cute" }}
{{- $_ := set $variables $name (print "/compile-cache/" $folder) }}
{{- end }}
{{- end -}}
groupName: gpu
numOfHosts: {{ $hosts }}
# An Engine asks Ray for no CPU and every other stage does, so none of those lands here.
rayStartParams: {num-cpus: "0", num-gpus: {{ div $gpus $hosts | quote }}, object-store-memory: "4294967296"}
template:
  metadata:
    {{- include "kimi.podMetadata" (list $gpu (dict "kimi-serve/release" .Release.Name "kimi-serve/group" "gpu")) | nindent 4 }}
  spec:
    {{- include "kimi.workerPod" (list . $gpu (include "kimi.downloads" . | fromJsonArray) $cache $stopSeconds) | nindent 4 }}
    containers:
      - name: ray
        {{- include "kimi.image" . | nindent 8 }}
        {{- include "kimi.stopHook" $stopSeconds | nindent 8 }}
        {{- if $isRoot }}
        # Kubernetes makes an added capability effective only for root.
        securityContext:
          runAsNonRoot: false
          runAsUser: 0
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL], add: [IPC_LOCK]}
        {{- else }}
        {{- include "kimi.unprivileged" . | nindent 8 }}
        {{- end }}
        {{- include "kimi.env" (list (include "kimi.rayVariables" . | fromYaml) $variables $gpu.env) | nindent 8 }}
        ports:
          # KubeRay's Service selects every worker, but sends clients only to a TCP port named
          # `serve`. The name is still here, for `kubectl port-forward`, which may pick this pod.
          - {name: serve, containerPort: 8000, protocol: UDP}
          - {name: metrics, containerPort: 8080}
        resources:
          requests: {{ merge (dict "memory" $memory.memory) $devices $gpu.resources | toJson }}
          limits: {{ merge (ternary dict (dict "memory" $memory.memory) (not (empty $memory.isElastic))) $devices | toJson }}
        volumeMounts:
          - {name: models, mountPath: /models, readOnly: true}
          {{- if $cache }}
          - {name: models, mountPath: /compile-cache, subPath: {{ $cache }}}
          {{- end }}
          - {name: shared-memory, mountPath: /dev/shm}
          {{- include "kimi.items" $gpu.extraVolumeMounts | nindent 10 }}
    volumes:
      - {name: models, persistentVolumeClaim: {claimName: {{ include "kimi.claim" . }}, readOnly: {{ not $cache }}}}
      - {name: shared-memory, emptyDir: {medium: Memory{{ if not $memory.isElastic }}, sizeLimit: {{ $memory.sharedMemory }}{{ end }}}}
      {{- include "kimi.items" $gpu.extraVolumes | nindent 6 }}
{{- end }}
