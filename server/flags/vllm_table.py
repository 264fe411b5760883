"""Every flag of `vllm serve` 0.36 that is not also one of ours, and some that it has dropped.

In a list of flags, `name` is a switch, `name=` takes a value and `name=...` takes several.
"""

# Other spellings, of our flags and of those below.
SPELLINGS = {
    "-ac": "--attention-config",
    "-asc": "--api-server-count",
    "-cc": "--compilation-config",
    "-dc": "--diffusion-config",
    "-dcp": "--decode-context-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpa": "--data-parallel-address",
    "-dpb": "--data-parallel-backend",
    "-dpe": "--data-parallel-external-lb",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpl": "--data-parallel-size-local",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-dpn": "--data-parallel-rank",
    "-dpp": "--data-parallel-rpc-port",
    "-dpr": "--data-parallel-start-rank",
    "-ep": "--enable-expert-parallel",
    "-i": "--input-file",
    "-n": "--nnodes",
    "-o": "--output-file",
    "-O": "--optimization-level",
    "-pcp": "--prefill-context-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-q": "--quantization",
    "-r": "--node-rank",
    "-sc": "--speculative-config",
    "-tp": "--tensor-parallel-size",
    "--dcp-kv-cache-interleave-size": "--cp-kv-cache-interleave-size",
    "--device-memory-utilization": "--gpu-memory-utilization",
    "--disable-uvicorn-access-log": "--no-access-log",
    "--no-disable-uvicorn-access-log": "--access-log",
    "--shutdown-timeout": "--drain-timeout",
    "--spec-method": "--speculative-config.method",
    "--spec-model": "--speculative-config.model",
    "--spec-tokens": "--speculative-config.num_speculative_tokens",
    "--uvicorn-log-level": "--log-level",
}

# Flags that promise a client nothing, whatever their value. Each is passed over, with its reason in the log.
UNNEEDED = {
    "the backend chooses its own kernels, graphs and blocks": """
        all2all-backend= attention-backend= attention-config= block-size= compilation-config= cuda-graph-sizes=...
        cudagraph-capture-sizes=... dbo-decode-token-threshold= dbo-prefill-token-threshold= dbo-schedule=
        dcp-comm-backend= dcp-q-replicate disable-cascade-attn disable-custom-all-reduce disable-hybrid-kv-cache-manager
        enable-batch-sharded-sampling enable-cumem-allocator enable-dbo enable-extensible-kv-cache
        enable-flash-late-interaction enable-flashinfer-autotune enable-hc-sp enable-shm-tensor-arena
        gdn-prefill-backend= guided-decoding-backend= ir-op-priority= jit-monitor-mode= jit-monitor-verbose
        kda-decode-backend= kda-prefill-backend= kernel-config= kv-sharing-fast-prefill linear-backend= mamba-backend=
        mamba-block-size= mamba-prefill-backend= mamba-ssu-algorithm= max-cudagraph-capture-size=
        max-seq-len-to-capture= moe-backend= monokernel optimization-level= performance-mode= replayssm-buffer-len=
        sparse-indexer-topk-backend= ubatch-size= use-fp64-gumbel use-replayssm
    """,
    "the scheduler and the prefix cache have no such tuning": """
        async-scheduling-depth= cache-aware-admission-threshold= cache-aware-admission-window=
        enable-mamba-shared-prefix-checkpoint enable-prefill-hold long-prefill-token-threshold=
        long-prefill-token-threshold-adaptive mamba-cache-mode= num-scheduler-steps= pp-microbatch-min-tokens=
        prefill-hold-max-wait= prefill-hold-ttft-weight= prefill-schedule-interval= prefix-cache-retention-interval=
        prefix-caching-hash-algo= prefix-match-unit= scheduler-reserve-full-isl swa-bounded-replay swap-space=
        watermark=
    """,
    "a prompt is always read in chunks of --max-num-batched-tokens": "enable-chunked-prefill",
    "weights are mapped, and each rank reads only its own part": """
        enable-ep-weight-filter max-parallel-loading-workers= pt-load-map-location= release-weight-page-cache
        safetensors-load-strategy= safetensors-prefetch-block-size= safetensors-prefetch-num-threads=
        shuffle-safetensors-files use-tqdm-on-load
    """,
    "only the files that the model needs are fetched": "ignore-patterns=...",
    "a model's own code is never run": "code-revision= trust-remote-code",
    "the checkpoint's own config says how it is quantized": "allow-deprecated-quantization",
    "tool calls are always read": "enable-auto-tool-choice",
    "--lora-modules and --lora-dir need no switch, and memory is taken as adapters need it": """
        enable-lora fully-sharded-loras lora-split-k-reduction= max-cpu-loras= max-expert-lora-rank= max-lora-rank=
        max-loras= specialize-active-lora
    """,
    "images are prepared, encoded and cached in one way (docs/images.md), and video is refused": """
        allowed-local-media-path= disable-chunked-mm-input disable-mm-preprocessor-cache
        encoder-cache-size= interleave-mm-strings media-io-kwargs=
        mm-device-do-normalize mm-encoder-attn-backend= mm-encoder-attn-dtype= mm-encoder-fp8-scale-path=
        mm-encoder-fp8-scale-save-every-wrap mm-encoder-fp8-scale-save-margin= mm-encoder-fp8-scale-save-path=
        mm-encoder-tp-mode= mm-hasher-algorithm= mm-ipc-gpu-memory-gb= mm-processor-cache-gb= mm-processor-cache-type=
        mm-processor-device= mm-shm-cache-buffer-name= mm-shm-cache-max-object-size-mb=
        mm-tensor-ipc= skip-mm-profiling trust-request-mm-kwargs video-pruning-method= video-pruning-rate=
    """,
    "the log has one line a request, with no prompt, and none for probes or statistics": """
        aggregate-engine-logging disable-access-log-for-endpoints= disable-log-requests disable-log-stats
        enable-log-deltas enable-log-requests log-error-stack max-log-len=
    """,
    "one process takes all requests, and prepares them in threads": """
        api-server-count= disable-frontend-multiprocessing renderer-num-workers=
    """,
    "a stream that waits is kept alive unasked": "sse-keep-alive-interval=",
}

# Flags that pass only where they ask for what we do, and else are refused with this advice. The values that pass
# follow `=`, between bars. A switch passes when it is off, and `no-name` is one that passes when it is on.
REFUSED = {
    "images are sized as the model's preprocessor_config.json says; change that file": "mm-processor-kwargs=",
    "run a server for each replica behind a router, or split one with --tensor-parallel-size (docs/deployment.md)": """
        data-parallel-address= data-parallel-backend=mp data-parallel-coordinator-startup-timeout-seconds=
        data-parallel-external-lb data-parallel-hybrid-lb data-parallel-multi-port-external-lb data-parallel-rank=
        data-parallel-rpc-port= data-parallel-size=1 data-parallel-size-local=1 data-parallel-start-rank=0
        data-parallel-supervisor-port= disable-nccl-for-dp-synchronization dp-supervisor-probe-failure-threshold=
        dp-supervisor-probe-interval-s= dp-supervisor-probe-timeout-s= dp-sync-interval= elastic-ep-max-dp-size=
        enable-elastic-ep enable-fault-tolerance fault-tolerance-config=
    """,
    "start the same command on each host under torchrun, which takes these settings (docs/parallelism.md)": """
        distributed-executor-backend=mp|uni headless headless-client-handshake-address= master-addr=127.0.0.1
        master-port= nnodes=1 node-rank=0
    """,
    "use --decode-context-parallel-size": "prefill-context-parallel-size=1",
    "--enable-expert-parallel places experts once; leave it out": """
        enable-eplb eplb-config= expert-placement-strategy=linear
    """,
    "use --stall-timeout": """
        all2all-timeout-seconds= cpu-distributed-timeout-seconds= distributed-timeout-seconds= watchdog-config=
    """,
    "set CUDA_VISIBLE_DEVICES or ASCEND_RT_VISIBLE_DEVICES, or use --backend": "device=auto device-ids=",
    "start the server under numactl": "numa-bind numa-bind-cpus=... numa-bind-nodes=...",
    "use --kv-cache-tokens": "kv-cache-memory-bytes= num-gpu-blocks-override=",
    "use --gpu-weights-percent": """
        cpu-offload-gb=0|0.0 cpu-offload-params=... offload-backend=auto offload-group-size=0 offload-num-in-group=1
        offload-params=... offload-prefetch-step=1
    """,
    "each worker encodes its own images; leave it out": """
        ec-events-config= ec-manager-config= ec-transfer-config=
    """,
    "KV is fetched over eight connections to each peer; leave it out": """
        max-async-kv-loads-per-step= max-num-inflight-kv-loads=
    """,
    "--kv-offloading-size keeps evicted blocks in this process's memory; leave it out": "kv-offloading-backend=native",
    "--kv-cache-dtype holds for every layer, with no scales; leave it out": """
        calculate-kv-scales kv-cache-dtype-skip-layers=...
    """,
    "recurrent states are float32; leave it out": """
        enable-mamba-cache-stochastic-rounding mamba-cache-dtype=auto|float32 mamba-cache-philox-rounds=0
        mamba-ssm-cache-dtype=auto|float32
    """,
    "use --max-num-batched-tokens": "max-num-scheduled-tokens=",
    "use --max-num-seqs for what runs, and --max-queue for what waits": """
        max-num-active-seqs= max-num-queued-reqs= max-num-queued-tokens=
    """,
    "requests go by `priority`, and callers take turns; leave it out": "scheduling-policy=fcfs|priority",
    "edit config.json in a copy of the model's folder, and serve that": """
        disable-sliding-window hf-config-path= model-class-overrides= rope-scaling= rope-theta=
    """,
    "pooling follows the model's modules.json; edit it in a copy of the model's folder": """
        override-pooler-config= pooler-config=
    """,
    "use --quantization, or serve a quantized checkpoint (docs/quantization.md)": "quantization-config=",
    "use --revision, or give --tokenizer a folder": "tokenizer-revision=",
    "set HF_HUB_CACHE": "download-dir=",
    "set HF_TOKEN": "hf-token=",
    "serve a folder or repository in transformers' layout, or a GGUF file (docs/models.md)": """
        config-format=auto|hf load-format=auto|fastsafetensors|gguf|hf|instanttensor|runai_streamer|safetensors
        model-impl=auto|vllm model-loader-extra-config= skip-tokenizer-init tokenizer-mode=auto|hf|slow
    """,
    "an adapter is applied whole, in the model's precision; leave it out (docs/features.md)": """
        default-mm-loras= enable-lora-embedding-modules enable-mixed-moe-lora-format enable-moe-shared-loras
        enable-tower-connector-lora lora-dtype=auto lora-target-modules=... max-lora-cls-labels=
    """,
    "only text and token ids are taken; leave it out": """
        diffusion-config= enable-mm-embeds enable-prompt-embeds mm-encoder-only mm-tensor-refs-config= omni
    """,
    "leave it out, with any parser that it adds: the template tells the format (docs/tool-calls.md)": """
        cohere-format=cmd4 no-cohere-is-reasoning-model reasoning-config= reasoning-parser-plugin= tool-parser-plugin=
    """,
    "send `strict` or `tool_choice` in each request": "exclude-tools-when-tool-choice-none tool-strict-level=",
    "the server runs no tools; offer them in each request, and run them in the client": "tool-server=",
    "use --chat-template, which is given each message's content as a string": """
        chat-template-content-format=auto|string response-role=assistant trust-request-chat-template
    """,
    "use --default-chat-template-kwargs": "anthropic-disabled-thinking-effort=auto reasoning-effort-map=",
    "send `logit_bias` in each request": "masked-token-ids=...",
    "send `stream_options.include_usage` in each request": "enable-force-include-usage",
    "a request may have 20 logprobs a token, before sampling shapes them; leave it out (docs/api.md)": """
        logprobs-mode=raw_logprobs max-logprobs=20 return-tokens-as-token-ids
    """,
    "replies have a fixed form; leave it out (docs/api.md)": """
        aux-output-config= enable-per-request-metrics enable-prompt-token-ids enable-return-routed-experts
        fingerprint-mode=full|none fingerprint-value= no-enable-prompt-tokens-details no-enable-request-id-headers
        per-request-spec-decode-metrics=none return-sampling-mask stream-interval=1
    """,
    "pass `logits_processors` to `slotserve.server.Server`, from Python": "logits-processors=... watermark-config=",
    "use --backend-option, or write a backend (docs/writing-a-backend.md)": """
        additional-config= engram-config= scheduler-cls= worker-cls=auto worker-extension-cls=
    """,
    "weights stay as they were loaded; restart the server to free or change them": """
        checkpoint-prepare-on-startup enable-nccl-comm-suspend enable-sleep-mode model-share-config=
        sleep-mode-backend=cumem sleep-mode-offload-cudagraph sleep-preserve-parameter-names=... weight-transfer-config=
    """,
    "/openapi.json lists every route, and no flag adds or hides one; leave it out": """
        disable-fastapi-docs enable-offline-docs enable-scale-out enable-server-load-tracking
        enable-tokenizer-info-endpoint endpoint-plugin-stop-timeout= grpc grpc-port= io-processor-plugin= tokens-only
    """,
    "put a reverse proxy in front of --host and --port": """
        h11-max-header-count= h11-max-incomplete-event-size= middleware= root-path= uds=
    """,
    "use --max-body-bytes (docs/limits.md)": "max-tokenize-tokens=",
    "--allowed-origins allows GET and POST with any headers, and no cookies; leave it out": """
        allow-credentials allowed-headers=*|["*"] allowed-methods=*|["*"]
    """,
    "restart the server to read a new certificate": "enable-ssl-refresh",
    "use --log-level and --log-format; the log never holds a prompt or a reply": """
        enable-log-outputs enable-logging-iteration-details log-config-file= logging-config=
    """,
    "an unknown SLOTSERVE_ variable gets a warning; leave it out": "fail-on-environ-validation",
    "use /metrics and --otlp-traces-endpoint, whose contents are fixed (docs/operation.md)": """
        collect-detailed-traces=... cudagraph-metrics custom-histogram-buckets= enable-layerwise-nvtx-tracing
        enable-mfu-metrics enable-trace-replay kv-cache-metrics kv-cache-metrics-sample= profiler-config=
        ray-workers-use-nsight show-hidden-metrics-for-version=
    """,
}

# Values of --quantization that only say what a checkpoint already is.
CHECKPOINT_FORMATS = frozenset(
    "ascend awq awq_marlin compressed-tensors gguf gptq gptq_marlin modelopt modelopt_fp4 moe_wna16 mxfp4".split()
)

# Methods of --speculative-config that we do not have.
OTHER_DRAFTERS = r"(\w+_)?mtp|dflash|dfly|dspark|eagle3?|mlp_speculator|suffix"

# Values that choose a maker's own files or code, where the repository's transformers files hold the same model.
MAKERS_FILES = {
    "--config-format": {"mistral"},
    "--load-format": {"mistral"},
    "--tokenizer-mode": {"mistral"},
}
