{{- $config := include "kimi.serveConfig" . | fromYaml }}
{{- $application := first $config.applications }}
{{- $pipeline := int ($application.args.engine.pipeline_parallel_size | default 1) }}
{{- $gpus := mul (int ($application.args.engine.tensor_parallel_size | default 1)) $pipeline }}
{{- $hosts := div (add $gpus .Values.gpu.perNode -1) .Values.gpu.perNode }}
{{- $engine := dict }}
{{- range $application.deployments }}{{ if eq .name "Engine" }}{{ $engine = . }}{{ end }}{{ end }}
{{- $scaling := $engine.autoscaling_config | default (dict "min_replicas" $engine.num_replicas "max_replicas" $engine.num_replicas) }}
{{- if mod $gpus $hosts }}
{{- fail (printf "gpu.perNode: %d GPUs do not divide evenly over %d nodes" $gpus $hosts) }}
{{- end }}
{{- if and (gt $hosts 1) (eq $pipeline 1) }}
{{- fail (printf "gpu.perNode: a tensor-parallel group of %d GPUs must fit on one node; lower args.engine.tensor_parallel_size and raise pipeline_parallel_size" $gpus) }}
{{- end }}
{{- if not (regexMatch "^[a-z][-a-z0-9]{0,39}$" .Release.Name) }}
{{- fail "KubeRay needs a release name of at most 40 letters, digits and dashes, starting with a letter" }}
{{- end }}
{{- if gt (int .Values.cpu.minReplicas) (int .Values.cpu.maxReplicas) }}
{{- fail "cpu.minReplicas is greater than cpu.maxReplicas" }}
{{- end }}
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: {{ .Release.Name }}
spec:
  serveConfigV2: |
    {{- toYaml $config | nindent 4 }}
  excludeHeadPodFromServeSvc: true
  upgradeStrategy: {type: {{ .Values.upgradeStrategy }}}
  rayClusterDeletionDelaySeconds: {{ .Values.drainSeconds }}
  serveService:
    metadata:
      name: {{ .Release.Name }}-api
      annotations: {{ toJson .Values.service.annotations }}
    spec:
      type: {{ .Values.service.type }}
      ports: [{name: serve, port: 8000, targetPort: 8000}]
  rayClusterConfig:
    rayVersion: {{ quote .Values.rayVersion }}
    authOptions: {mode: token, secretName: {{ include "kimi.rayTokenSecret" . }}}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
      {{- include "kimi.unprivileged" . | nindent 6 }}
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
      rayStartParams: {num-cpus: "0", num-gpus: "0"}
      template:
        metadata:
          labels: {kimi-serve/release: {{ .Release.Name }}, kimi-serve/group: head}
        spec:
          {{- include "kimi.pod" . | nindent 10 }}
          nodeSelector: {{ toJson .Values.head.nodeSelector }}
          tolerations: {{ toJson .Values.head.tolerations }}
          containers:
            - name: ray
              {{- include "kimi.image" . | nindent 14 }}
              {{- include "kimi.unprivileged" . | nindent 14 }}
              env: {{ include "kimi.rayEnv" . | trim | nindent 16 }}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
                - {name: metrics, containerPort: 8080}
              resources: {requests: {{ toJson .Values.head.resources }}, limits: {memory: {{ .Values.head.resources.memory }}}}
    workerGroupSpecs:
      - groupName: cpu
        minReplicas: {{ .Values.cpu.minReplicas }}
        maxReplicas: {{ .Values.cpu.maxReplicas }}
        rayStartParams: {num-cpus: {{ quote .Values.cpu.cores }}, num-gpus: "0", object-store-memory: "536870912"}
        template:
          metadata:
            labels: {kimi-serve/release: {{ .Release.Name }}, kimi-serve/group: cpu}
          spec:
            {{- include "kimi.workerPod" (list . .Values.cpu "tokenizer") | nindent 12 }}
            topologySpreadConstraints:
              - maxSkew: 1
                topologyKey: kubernetes.io/hostname
                whenUnsatisfiable: ScheduleAnyway
                labelSelector: {matchLabels: {kimi-serve/release: {{ .Release.Name }}, kimi-serve/group: cpu}}
            containers:
              - name: ray
                {{- include "kimi.image" . | nindent 16 }}
                {{- include "kimi.unprivileged" . | nindent 16 }}
                {{- include "kimi.drain" . | nindent 16 }}
                env:
                  {{- include "kimi.rayEnv" . | trim | nindent 18 }}
                  {{- if not .Values.allowAnonymous }}
                  - name: KIMI_API_KEYS
                    valueFrom: {secretKeyRef: {name: {{ include "kimi.apiKeySecret" . }}, key: keys}}
                  {{- end }}
                ports: [{name: serve, containerPort: 8000}, {name: metrics, containerPort: 8080}]
                resources:
                  requests: {cpu: {{ quote .Values.cpu.cores }}, memory: {{ .Values.cpu.memory }}}
                  limits: {memory: {{ .Values.cpu.memory }}}
                volumeMounts: [{name: models, mountPath: /models, readOnly: true}]
            volumes:
              - {name: models, persistentVolumeClaim: {claimName: {{ include "kimi.claim" . }}, readOnly: true}}
      - groupName: gpu
        minReplicas: {{ int $scaling.min_replicas }}
        maxReplicas: {{ int $scaling.max_replicas }}
        numOfHosts: {{ $hosts }}
        # An Engine asks Ray for no CPU and every other stage does, so none of those lands here.
        rayStartParams: {num-cpus: "0", num-gpus: {{ div $gpus $hosts | quote }}, object-store-memory: "4294967296"}
        template:
          metadata:
            labels: {kimi-serve/release: {{ .Release.Name }}, kimi-serve/group: gpu}
          spec:
            {{- include "kimi.workerPod" (list . .Values.gpu "weights") | nindent 12 }}
            containers:
              - name: ray
                {{- include "kimi.image" . | nindent 16 }}
                {{- include "kimi.drain" . | nindent 16 }}
                securityContext:
                  allowPrivilegeEscalation: false
                  capabilities: {drop: [ALL]{{ if .Values.gpu.rdma.enabled }}, add: [IPC_LOCK]{{ end }}}
                env:
                  {{- include "kimi.rayEnv" . | trim | nindent 18 }}
                  - {name: VLLM_HOST_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
                  {{- range $name, $value := merge (deepCopy .Values.gpu.env) (dict "VLLM_ENGINE_READY_TIMEOUT_S" "7200") }}
                  - {name: {{ $name }}, value: {{ quote $value }}}
                  {{- end }}
                ports: [{name: serve, containerPort: 8000}, {name: metrics, containerPort: 8080}]
                {{- $devices := dict .Values.gpu.resourceName (div $gpus $hosts) }}
                {{- with .Values.gpu.rdma }}{{ if .enabled }}{{ $_ := set $devices .resourceName .count }}{{ end }}{{ end }}
                resources:
                  requests: {{ merge (dict) $devices .Values.gpu.resources | toJson }}
                  limits: {{ merge (dict "memory" .Values.gpu.resources.memory) $devices | toJson }}
                volumeMounts:
                  - {name: models, mountPath: /models, readOnly: true}
                  - {name: shared-memory, mountPath: /dev/shm}
            volumes:
              - {name: models, persistentVolumeClaim: {claimName: {{ include "kimi.claim" . }}, readOnly: true}}
              - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: {{ .Values.gpu.sharedMemory }}}}
