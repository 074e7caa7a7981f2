# The Serve config to run: a file in configs/. The GPU pods are sized from it.
config: kimi
# Merged over that config's `args`, such as {engine: {max_model_len: 131072}}.
args: {}
# Merged over its deployments, by name, such as {Engine: {autoscaling_config: {max_replicas: 2}}}.
deployments: {}

image:
  repository: kimi-serve  # build k8s/Dockerfile, and push it to your registry
  tag: ""  # default: the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []
rayVersion: 2.61.0  # must be the image's

# Existing Secrets. The chart generates the first two if they are not named.
secrets:
  apiKeys: ""  # key `keys`: one or more, separated by commas
  rayToken: ""  # key `auth_token`
  hubToken: ""  # key `token`
allowAnonymous: false  # serve without API keys

modelVolume:
  existingClaim: ""
  storageClassName: ""  # must support ReadWriteMany
  size: 700Gi
  download: true  # false: the volume already holds a Hugging Face cache, in hub/

head:
  resources: {cpu: "2", memory: 8Gi}
  nodeSelector: {}
  tolerations: []
  # With Redis, the workers keep serving while the head restarts.
  faultTolerance: {redisAddress: "", passwordSecret: ""}  # the Secret's key is `password`

cpu:
  minReplicas: 2
  maxReplicas: 12
  cores: 4
  memory: 8Gi
  nodeSelector: {}
  tolerations: []

gpu:
  perNode: 8
  resourceName: nvidia.com/gpu
  resources: {cpu: "32", memory: 700Gi}
  sharedMemory: 64Gi  # counts toward `memory`
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  rdma: {enabled: false, resourceName: rdma/ib, count: 1}
  env: {}

drainSeconds: 1200  # how long streams get to end when a pod or an old cluster goes
upgradeStrategy: NewCluster  # needs spare GPUs; or None

service:
  type: ClusterIP
  annotations: {}
ingress: {enabled: false, className: nginx, host: "", tlsSecret: "", annotations: {}}
httpRoute: {enabled: false, parentRefs: [], hostnames: []}

networkPolicy:
  enabled: true
  operatorNamespace: ""  # default: KubeRay's operator in any namespace
  prometheusNamespace: monitoring

# A PodMonitor, alert rules and a Grafana dashboard. Needs the Prometheus operator.
monitoring:
  enabled: false
  labels: {}  # those that your Prometheus selects on

loadTest:
  enabled: false
  workers: 4
  users: 256
  spawnRate: 16
  duration: 10m
  extraArgs: []
