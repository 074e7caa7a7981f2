{{- with .Values.loadTest }}
{{- if .enabled }}
{{- $master := printf "%s-locust" $.Release.Name }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $master }}
spec:
  selector: {kimi-serve/load-test: {{ $.Release.Name }}, kimi-serve/role: master}
  ports: [{name: workers, port: 5557}]
{{- if $.Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $master }}
spec:
  # The master hands its options, the API key among them, to any worker that joins.
  podSelector: {matchLabels: {kimi-serve/load-test: {{ $.Release.Name }}}}
  policyTypes: [Ingress]
  ingress: [{from: [{podSelector: {matchLabels: {kimi-serve/load-test: {{ $.Release.Name }}}}}]}]
{{- end }}
{{- range $role := list "master" "worker" }}
{{- $test := $.Values.loadTest }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $master }}-{{ $role }}-{{ $.Release.Revision }}
spec:
  backoffLimit: 0
  parallelism: {{ eq $role "master" | ternary 1 $test.workers }}
  template:
    metadata:
      {{- include "kimi.podMetadata" (list $.Values.cpu (dict "kimi-serve/load-test" $.Release.Name "kimi-serve/role" $role)) | nindent 6 }}
    spec:
      {{- include "kimi.taskPod" $ | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: locust
          {{- include "kimi.image" $ | nindent 10 }}
          {{- include "kimi.unprivileged" $ | nindent 10 }}
          command: [locust, -f, /opt/kimi-serve/loadtest/locustfile.py]
          args:
            {{- if eq $role "master" }}
            - --master
            - --headless
            - --only-summary
            - --expect-workers={{ $test.workers }}
            - --users={{ $test.users }}
            - --spawn-rate={{ $test.spawnRate }}
            - --run-time={{ $test.duration }}
            - --host=http://{{ $.Release.Name }}-api:8000
            - --model={{ include "kimi.modelName" $ }}
            {{- range $test.extraArgs }}
            - {{ quote . }}
            {{- end }}
            {{- else }}
            - --worker
            - --master-host={{ $master }}
            {{- end }}
          {{- if not $.Values.allowAnonymous }}
          {{- include "kimi.env" (list (dict "KIMI_API_KEY" (include "kimi.apiKeys" $ | fromJson))) | nindent 10 }}
          {{- end }}
          resources: {requests: {cpu: "1", memory: 1Gi}, limits: {memory: 2Gi}}
{{- end }}
{{- end }}
{{- end }}
