#!/bin/bash
# Some vendors set their library paths in shell scripts. The exec lets signals reach the server.
command=("$@")
set --  # a sourced script would read these as its own arguments
for script in /etc/shinit_v2 /usr/local/Ascend/ascend-toolkit/set_env.sh; do
    if [ -f "$script" ]; then
        source "$script"
    fi
done
if [ -f /usr/local/Ascend/nnal/atb/set_env.sh ]; then
    source /usr/local/Ascend/nnal/atb/set_env.sh --cxx_abi=1  # or else it imports torch twice to find that out
fi
exec "${command[@]}"
