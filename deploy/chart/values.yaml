# docs/deployment.md explains each value, and deploy/mixed-fleet.yaml is a worked example.

model: HuggingFaceTB/SmolLM2-135M-Instruct
servedModelName: ""  # empty: the same as model
targetItlMs: 0  # a worker that would take longer between tokens declines; 0: no target. It needs the relay

pools:
  - name: cpu
    backend: cpu
    image: slotserve:cpu
    resources:
      requests: {cpu: 2, memory: 4Gi}
      limits: {memory: 4Gi}

# A pool may set any of these. Maps merge with the defaults, and anything else replaces them.
poolDefaults:
  replicas: 1
  role: ""  # prefill or decode, on every pool or on none
  model: ""  # this pool's own copy of the model, such as a TensorRT engine
  resourceName: ""  # the device plugin's, such as nvidia.com/gpu
  devices: 1
  resources: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  runtimeClassName: ""
  schedulerName: ""  # volcano, where the Ascend device plugin runs in that mode
  podLabels: {}
  podAnnotations: {}
  supplementalGroups: []
  env: {}  # any SLOTSERVE_ setting that the chart does not set itself
  envFrom: []
  modelVolume: {}  # the volume source for /models; empty gives an emptyDir
  volumes: []
  volumeMounts: []
  verify: false  # run `slotserve verify` before the pod serves
  verifyArgs: []
  startupSeconds: 1800
  # shutdownDelaySeconds: 10, or 0 behind the relay
  drainSeconds: 120
  maxSurge: 1
  maxUnavailable: 0
  disruptionBudget: 1  # pods that a node drain may take at once
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    waitingPerReplica: 8

apiKey:
  secretName: ""  # empty: no key is needed
  secretKey: api-key

kvTransfer:  # the secret, of 16 characters or more, that pools with roles share
  secretName: ""
  secretKey: secret

imagePullSecrets: []

# It stands before the router, and moves a stream to another worker when its own stops or dies.
relay:
  image: ""  # such as slotserve:cpu, of the workers' version; empty: no relay
  standby: false  # run it, but leave the Service on the router: the first step in adding it to a live release
  replicas: 2
  resources:  # a replica uses one core at most
    requests: {cpu: 500m, memory: 256Mi}
  nodeSelector: {}
  tolerations: []
  env: {}
  shutdownDelaySeconds: 5
  drainSeconds: 600  # its own streams have nowhere to go

router:
  image: slotserve:router
  replicas: 2
  resources:
    requests: {cpu: 500m, memory: 512Mi}
  nodeSelector: {}
  tolerations: []
  drainSeconds: 120
  # Flags of vllm-router. The chart adds those for discovery and metrics.
  flags:
    policy: cache_aware
    balance-abs-threshold: 8
    health-check-interval-secs: 1
    health-failure-threshold: 2
    health-success-threshold: 1
    cb-failure-threshold: 3
    cb-timeout-duration-secs: 2
    retry-max-retries: 8
    worker-startup-check-interval: 1

service:
  port: 8000

ingress:
  host: ""  # empty: no Ingress
  className: ""
  tlsSecretName: ""
  annotations: {}

networkPolicy:
  enabled: false  # lets only the release's own pods reach the workers, and the router behind a relay
  metricsFrom: []  # peers that may also reach them, such as Prometheus's namespace

monitoring:
  podMonitor: false  # needs the Prometheus operator
  dashboard: false  # a ConfigMap for Grafana's sidecar
  labels: {}  # for both; kube-prometheus-stack selects PodMonitors by its own `release` label
  prometheusAddress: ""  # where KEDA queries
