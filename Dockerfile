ARG CPU_BASE=python:3.12-slim-bookworm

FROM ${CPU_BASE} AS build
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
WORKDIR /src
COPY . .
RUN python3 -m venv /opt/slotserve && /opt/slotserve/bin/pip install --no-cache-dir .

FROM ${CPU_BASE} AS cpu
COPY --from=build /opt/slotserve /opt/slotserve
RUN useradd --uid 10001 --create-home slotserve && install -d -o slotserve /models
USER 10001
ENV PATH=/opt/slotserve/bin:$PATH HF_HOME=/models SLOTSERVE_HOST=0.0.0.0
VOLUME /models
EXPOSE 8000
ENTRYPOINT ["slotserve"]
CMD ["serve"]
