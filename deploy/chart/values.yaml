# docs/deployment.md explains each value, and deploy/mixed-fleet.yaml is a worked example.

model: HuggingFaceTB/SmolLM2-135M-Instruct
servedModelName: ""  # empty: the same as model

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
  shutdownDelaySeconds: 10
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

imagePullSecrets: []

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

monitoring:
  podMonitor: false  # needs the Prometheus operator
  dashboard: false  # a ConfigMap for Grafana's sidecar
  labels: {}  # for both; kube-prometheus-stack selects PodMonitors by its own `release` label
  prometheusAddress: ""  # where KEDA queries
