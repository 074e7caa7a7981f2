# The Serve config to run: a file in configs/. The GPU pods are sized from it.
config: kimi
# Merged over that config's `args`, such as {engine: {max_model_len: 131072}}. A null removes
# a key.
args: {}
# Merged over its deployments, by name, such as {Engine: {num_replicas: 2}}. Unless these say
# otherwise, the Ingress, Renderer and Parser each get at least two replicas, on different pods.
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
  keysFile: ""  # key `keys.yaml`: named keys and their quotas. A change needs no restart
  storeUrl: ""  # key `url`: your own PostgreSQL, as postgresql://USER:PASSWORD@HOST/NAME
allowAnonymous: false  # serve without API keys

# The PostgreSQL that keeps responses and files. It is not run with `secrets.storeUrl`, or with
# `args: {store: false}`. Its pod is placed as the CPU pods are.
store:
  image: postgres:17  # another major version cannot read its volume
  storageClassName: ""
  size: 50Gi

modelVolume:
  existingClaim: ""
  storageClassName: ""  # must support ReadWriteMany
  size: 700Gi
  download: true  # false: the volume already holds a Hugging Face cache, in hub/
  hubEndpoint: ""  # a mirror of the hub, such as https://hub.example.com
  proxy: ""  # for the download, such as http://proxy.example.com:3128
  env: {}  # more variables for the download, such as NO_PROXY or SSL_CERT_FILE
  waitSeconds: 86400  # a pod that has waited this long, for its files or for a node, is replaced
  compileCache: auto  # keep compiled kernels on the volume: true, false, or auto (if `download`)

# `head`, `cpu` and `gpu` each also take these keys, in Kubernetes' own form:
#   affinity, topologySpreadConstraints, priorityClassName, runtimeClassName, serviceAccountName,
#   podLabels, podAnnotations, extraVolumes, extraVolumeMounts
# A value in `env` is a scalar or {valueFrom: ...}. The download and the tests run as CPU pods do,
# and the download also gets their extra volumes.
head:
  resources: {cpu: "2", memory: 8Gi}
  nodeSelector: {}
  tolerations: []
  env: {}
  # With Redis, the workers keep serving while the head restarts.
  faultTolerance: {redisAddress: "", passwordSecret: ""}  # the Secret's key is `password`

cpu:
  minReplicas: 2
  maxReplicas: 12
  cores: 4
  memory: 8Gi
  nodeSelector: {}
  tolerations: []
  env: {}

gpu:
  perNode: 8
  resourceName: nvidia.com/gpu
  resources: {cpu: "32", memory: ""}  # default memory: 700Gi plus the config's KV offload
  sharedMemory: ""  # default: 64Gi plus the config's KV offload. It counts toward `memory`
  loadSeconds: 1800  # how long a pod that is going serves on while its replacement loads
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  rdma:
    enabled: false
    resourceName: rdma/ib
    count: 1
    runAsRoot: false  # with IPC_LOCK, for nodes whose container runtime limits locked memory
  env: {}

drainSeconds: 1200  # how long streams get to end when a pod or an old cluster goes
upgradeStrategy: NewCluster  # needs spare GPUs. None refuses a change that needs a new cluster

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

# `helm test` runs `kimi-serve verify`.
verify:
  gpu: ""  # such as H200, to print the predicted speeds beside the measured ones
  extraArgs: []

loadTest:
  enabled: false
  workers: 4
  users: 256
  spawnRate: 16
  duration: 10m
  extraArgs: []
