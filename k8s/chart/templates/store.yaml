{{- if include "kimi.runsPostgres" . }}
{{- $store := .Values.store }}{{ $name := print .Release.Name "-store" }}
{{- $labels := dict "kimi-serve/store" .Release.Name }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}
  annotations: {helm.sh/resource-policy: keep}  # so that an uninstall keeps what users stored
spec:
  accessModes: [ReadWriteOnce]
  {{- with $store.storageClassName }}
  storageClassName: {{ . }}
  {{- end }}
  resources: {requests: {storage: {{ $store.size }}}}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
spec:
  selector: {{ toJson $labels }}
  ports: [{name: postgres, port: 5432}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
spec:
  serviceName: {{ $name }}
  selector: {matchLabels: {{ toJson $labels }}}
  template:
    metadata:
      {{- include "kimi.podMetadata" (list .Values.cpu $labels) | nindent 6 }}
    spec:
      {{- include "kimi.taskPod" . | nindent 6 }}
      containers:
        - name: postgres
          image: {{ quote $store.image }}
          {{- include "kimi.unprivileged" . | nindent 10 }}
          # A failed statement's error would otherwise put its row, with users' content, in the log.
          args: [-c, log_error_verbosity=terse]
          env:
            - {name: POSTGRES_USER, value: kimi}
            - {name: POSTGRES_PASSWORD, valueFrom: {secretKeyRef: {name: {{ $name }}, key: password}}}
            - {name: PGDATA, value: /store/data}
          ports: [{name: postgres, containerPort: 5432}]
          readinessProbe: {exec: {command: [pg_isready, -h, 127.0.0.1, -U, kimi]}, timeoutSeconds: 5}
          resources: {requests: {cpu: 500m, memory: 2Gi}, limits: {memory: 4Gi}}
          volumeMounts: [{name: store, mountPath: /store}]
      volumes: [{name: store, persistentVolumeClaim: {claimName: {{ $name }}}}]
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
spec:
  podSelector: {matchLabels: {{ toJson $labels }}}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: {kimi-serve/release: {{ .Release.Name }}, kimi-serve/group: cpu}}}]
      ports: [{port: 5432}]
{{- end }}
{{- end }}
