# One host: docker compose --file deploy/compose.yaml up --build
# For more workers, add their profiles and list them in WORKERS, or name one in PREFILL and one in DECODE.
# docs/deployment.md has examples.
name: slotserve

x-worker: &worker
  environment:
    SLOTSERVE_MODEL: ${SLOTSERVE_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
    SLOTSERVE_API_KEY: ${SLOTSERVE_API_KEY:-}
    SLOTSERVE_KV_TRANSFER_SECRET: ${SLOTSERVE_KV_TRANSFER_SECRET:-}
    SLOTSERVE_TARGET_ITL_MS: ${SLOTSERVE_TARGET_ITL_MS:-}
    SLOTSERVE_HAND_OVER: ${SLOTSERVE_HAND_OVER:-false}  # a lone worker has nobody to hand its streams to
    HF_TOKEN: ${HF_TOKEN:-}
  volumes: ["models:/models"]
  shm_size: 2gb
  stop_grace_period: 40s
  restart: unless-stopped

x-nvidia: &nvidia
  resources:
    reservations:
      devices:
        - {driver: nvidia, device_ids: ["${GPU:-0}"], capabilities: [gpu]}

services:
  relay:
    build: {context: .., target: cpu}
    command: [relay, "http://router:8000"]
    environment:
      SLOTSERVE_API_KEY: ${SLOTSERVE_API_KEY:-}
    ports: ["127.0.0.1:8000:8000"]
    restart: unless-stopped
    stop_grace_period: 40s
    depends_on:  # so that `down` stops it first, and its streams can finish
      router: {condition: service_started}
      cpu: {condition: service_started}
      torch: &if-enabled {condition: service_started, required: false}
      trtllm: *if-enabled
      paddle: *if-enabled
      ascend: *if-enabled

  router:
    build: {context: .., target: router}
    restart: unless-stopped
    stop_grace_period: 40s
    command: >-
      --worker-urls ${WORKERS:-http://cpu:8000}
      ${PREFILL:+--vllm-pd-disaggregation --prefill} ${PREFILL:-}
      ${DECODE:+--vllm-pd-disaggregation --decode} ${DECODE:-}
      --policy=cache_aware
      --balance-abs-threshold=8
      --health-check-interval-secs=1
      --health-failure-threshold=2
      --health-success-threshold=1
      --cb-failure-threshold=3
      --cb-timeout-duration-secs=2
      --retry-max-retries=8
      --worker-startup-check-interval=1

  cpu:
    <<: *worker
    build: {context: .., target: cpu}

  torch:
    <<: *worker
    profiles: [torch]
    build: {context: .., target: torch}
    deploy: *nvidia

  trtllm:
    <<: *worker
    profiles: [trtllm]
    build: {context: .., target: trtllm}
    ipc: host
    deploy: *nvidia

  paddle:
    <<: *worker
    profiles: [paddle]
    build: {context: .., target: paddle}
    deploy: *nvidia

  ascend:
    <<: *worker
    profiles: [ascend]
    build:
      context: ..
      target: ascend
      args: [TORCH_CPU_INDEX]
    group_add: ["${NPU_GROUP:-1000}"]
    devices: ["/dev/davinci${NPU:-0}", /dev/davinci_manager, /dev/devmm_svm, /dev/hisi_hdc]
    volumes:
      - models:/models
      - /usr/local/dcmi:/usr/local/dcmi:ro
      - /usr/local/bin/npu-smi:/usr/local/bin/npu-smi:ro
      - /usr/local/Ascend/driver/lib64:/usr/local/Ascend/driver/lib64:ro
      - /usr/local/Ascend/driver/version.info:/usr/local/Ascend/driver/version.info:ro
      - /etc/ascend_install.info:/etc/ascend_install.info:ro

volumes:
  models:
