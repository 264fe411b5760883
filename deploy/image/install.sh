#!/bin/sh
# install.sh [EXTRA [REQUIREMENT...]] installs the wheel beside it, and makes the user and the folder for models.
set -eu
wheel=$(echo /opt/slotserve/slotserve-*.whl)
extras=kv-events
if [ $# -gt 0 ]; then
    extras="$extras,$1"
    shift
fi
PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir "${wheel}[$extras]" "$@"
groupadd --gid 10001 slotserve
useradd --uid 10001 --gid 10001 --no-log-init --create-home slotserve
install -d -o slotserve -g slotserve /models
