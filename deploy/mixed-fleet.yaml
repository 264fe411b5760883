# helm install llm deploy/chart --namespace llm --values deploy/mixed-fleet.yaml
model: Qwen/Qwen3-8B
targetItlMs: 50  # so that the cpu pool takes only what would otherwise wait

apiKey:
  secretName: llm-key

relay:
  image: registry.example.com/slotserve:cpu  # it needs no device and no model

router:
  image: registry.example.com/slotserve:router

poolDefaults:
  env:
    SLOTSERVE_MAX_MODEL_LEN: 16384  # the same everywhere, since any pool may get any request

pools:
  - name: nvidia
    backend: torch
    image: registry.example.com/slotserve:torch
    resourceName: nvidia.com/gpu
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
    autoscaling: {enabled: true, minReplicas: 2, maxReplicas: 8}

  - name: ascend
    backend: ascend
    image: registry.example.com/slotserve:ascend
    resourceName: huawei.com/Ascend910
    replicas: 2
    nodeSelector: {kubernetes.io/arch: arm64}
    # schedulerName: volcano  # if the device plugin runs in its Volcano mode
    supplementalGroups: [1000]  # the group that owns /dev/davinci* on the nodes
    verify: true
    verifyArgs: [Qwen/Qwen3-0.6B]
    maxSurge: 0  # no spare NPU for an update, so one pod stops first
    maxUnavailable: 1

  - name: cpu
    backend: cpu
    image: registry.example.com/slotserve:cpu
    resources:
      requests: {cpu: 32, memory: 64Gi}
      limits: {cpu: 32, memory: 64Gi}

monitoring:
  podMonitor: true
  dashboard: true
  labels: {release: kube-prometheus-stack}  # what your Prometheus selects PodMonitors by
  prometheusAddress: http://prometheus-operated.monitoring:9090
