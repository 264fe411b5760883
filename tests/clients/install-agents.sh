#!/bin/sh
# Installs the agents that slow_agents.py runs: install-agents.sh FOLDER PYTHON. It needs npm.
set -eu
folder=$1 python=$2

"$python" -m venv "$folder/python"
"$folder/python/bin/python" -m pip install --quiet --no-compile --disable-pip-version-check \
    --requirement "$(dirname "$0")/agents-requirements.txt"
npm install --prefix "$folder" --silent --ignore-scripts --no-audit --no-fund --no-update-notifier @openai/codex@0.177.3
