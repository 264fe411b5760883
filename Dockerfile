# One target for each backend, and one for the router: docker build --target cpu --tag slotserve:cpu .
# The relay runs from the cpu image.
# A vendor's base brings its framework, so slotserve goes into that base's own Python.
ARG CPU_BASE=docker.io/library/python:3.12-slim-bookworm
ARG TORCH_BASE=docker.io/pytorch/pytorch:2.11.0-cuda12.8-cudnn9-runtime
ARG TRTLLM_BASE=nvcr.io/nvidia/tensorrt-llm/release:1.2.1
ARG ASCEND_BASE=quay.io/ascend/cann:9.1.0-910b-ubuntu22.04-py3.12
ARG PADDLE_BASE=ccr-2vdh3abv-pub.cnc.bj.baidubce.com/paddlepaddle/paddle:3.2.0-gpu-cuda12.6-cudnn9.5

FROM ${CPU_BASE} AS build
# Debian removes superseded versions, so a pin would stop building.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
WORKDIR /src
COPY . .
RUN python3 -m pip wheel --no-cache-dir --no-deps --wheel-dir /opt/slotserve . && cp deploy/image/* /opt/slotserve

FROM ${CPU_BASE} AS router
RUN PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir vllm-router==0.1.17
USER 10001:10001
EXPOSE 8000
HEALTHCHECK --interval=10s CMD ["python3", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/readiness')"]
ENTRYPOINT ["vllm-router", "--host", "0.0.0.0", "--port", "8000"]

FROM ${TORCH_BASE} AS torch
# Triton compiles a launcher for each kernel at run time.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev python3-dev && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/slotserve /opt/slotserve
RUN /opt/slotserve/install.sh torch
USER 10001:10001
ENV SLOTSERVE_BACKEND=torch SLOTSERVE_TORCH_DEVICE=cuda SLOTSERVE_HOST=0.0.0.0 HF_HOME=/models
VOLUME /models
EXPOSE 8000
HEALTHCHECK --interval=10s --start-period=30m CMD ["python3", "/opt/slotserve/healthcheck.py"]
ENTRYPOINT ["slotserve"]
CMD ["serve"]

FROM ${TRTLLM_BASE} AS trtllm
COPY --from=build /opt/slotserve /opt/slotserve
# Without the extra, so that pip never replaces the base's own build of TensorRT-LLM.
RUN /opt/slotserve/install.sh
USER 10001:10001
ENV SLOTSERVE_BACKEND=trtllm SLOTSERVE_HOST=0.0.0.0 HF_HOME=/models
VOLUME /models
EXPOSE 8000
HEALTHCHECK --interval=10s --start-period=30m CMD ["python3", "/opt/slotserve/healthcheck.py"]
ENTRYPOINT ["/opt/slotserve/with-vendor-environment.sh", "slotserve"]
CMD ["serve"]

FROM ${ASCEND_BASE} AS ascend
ARG TORCH_VERSION=2.10.0
ARG TORCH_NPU_VERSION=2.10.0.post4
# On x86-64 the default torch is a CUDA build, which torch-npu refuses: give an index of CPU builds.
ARG TORCH_CPU_INDEX=
COPY --from=build /opt/slotserve /opt/slotserve
RUN env PIP_BREAK_SYSTEM_PACKAGES=1 ${TORCH_CPU_INDEX:+"PIP_INDEX_URL=$TORCH_CPU_INDEX"} \
        python3 -m pip install --no-cache-dir "torch==${TORCH_VERSION}" \
    && TORCH_DEVICE_BACKEND_AUTOLOAD=0 python3 -c \
        "import sys, torch; sys.exit(torch.version.cuda and 'this torch is a CUDA build; set TORCH_CPU_INDEX')" \
    && /opt/slotserve/install.sh ascend "torch-npu==${TORCH_NPU_VERSION}"
USER 10001:10001
# CANN's operator compiler writes in the working directory.
WORKDIR /home/slotserve
ENV SLOTSERVE_BACKEND=ascend SLOTSERVE_HOST=0.0.0.0 HF_HOME=/models
VOLUME /models
EXPOSE 8000
HEALTHCHECK --interval=10s --start-period=30m CMD ["python3", "/opt/slotserve/healthcheck.py"]
ENTRYPOINT ["/opt/slotserve/with-vendor-environment.sh", "slotserve"]
CMD ["serve"]

FROM ${PADDLE_BASE} AS paddle
COPY --from=build /opt/slotserve /opt/slotserve
RUN /opt/slotserve/install.sh paddle
USER 10001:10001
ENV SLOTSERVE_BACKEND=paddle SLOTSERVE_PADDLE_DEVICE=gpu SLOTSERVE_HOST=0.0.0.0 HF_HOME=/models
VOLUME /models
EXPOSE 8000
HEALTHCHECK --interval=10s --start-period=30m CMD ["python3", "/opt/slotserve/healthcheck.py"]
ENTRYPOINT ["slotserve"]
CMD ["serve"]

# Last, so that it is the default.
FROM ${CPU_BASE} AS cpu
COPY --from=build /opt/slotserve /opt/slotserve
RUN /opt/slotserve/install.sh
USER 10001:10001
ENV SLOTSERVE_BACKEND=cpu SLOTSERVE_HOST=0.0.0.0 HF_HOME=/models
VOLUME /models
EXPOSE 8000
HEALTHCHECK --interval=10s --start-period=30m CMD ["python3", "/opt/slotserve/healthcheck.py"]
ENTRYPOINT ["slotserve"]
CMD ["serve"]
