#!/bin/sh
# install-tools.sh FOLDER fetches what `make test-deploy` needs, and skips what is there already.
set -eu
folder=$(realpath -m "$1")
if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null || ! command -v micromamba >/dev/null; then
    echo "make test-deploy needs root on Debian, and micromamba on PATH" >&2
    exit 1
fi
mkdir -p "$folder"
if ! command -v buildah >/dev/null || ! command -v mmdebstrap >/dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq buildah mmdebstrap openssl
fi
if [ ! -x "$folder/tools/bin/kube-apiserver" ]; then
    micromamba create --quiet --yes --prefix "$folder/tools" --channel conda-forge \
        docker-compose etcd kubernetes-client kubernetes-helm kubernetes-server prometheus
fi
if [ ! -f "$folder/base.tar" ]; then
    mmdebstrap --quiet --variant=apt --include=ca-certificates,passwd,python3-pip,libpython3-dev \
        bookworm "$folder/unfinished.tar"
    mv "$folder/unfinished.tar" "$folder/base.tar"
fi
