#!/bin/bash
# Trains on Slurm with Apptainer: the first nodes run a vLLM server each, and the others run the trainer.
# NOT RUN ON A CLUSTER: it is tested only with stand-ins for srun, scontrol, apptainer, vllm and curl. See docs/guides/cluster.md.
#
#   export IMAGE=outrider.sif VLLM_IMAGE=vllm.sif SHARED=/shared HF_HOME=/shared/hf
#   sbatch recipes/train.sbatch ENV --config RECIPE.toml --out /shared/runs/NAME [more flags of `outrider train`]
#
#SBATCH --job-name=outrider
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -euo pipefail

: "${IMAGE:?set it to an image that has outrider}" "${VLLM_IMAGE:?set it to an image that has vLLM}"
: "${HF_HOME:?set it to the folder that hf download filled}"
: "${SHARED:?set it to the shared folder that holds HF_HOME, the data and the run}"
samplers=${SAMPLER_NODES:-1} cards=${SLURM_GPUS_ON_NODE:-8} port=${SAMPLER_PORT:-8000}
read -ra vllm_flags <<<"${VLLM_FLAGS:---enable-lora --max-lora-rank 16}"

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
trainers=("${nodes[@]:samplers}")
((samplers > 0 && ${#trainers[@]} > 0)) || { echo "Ask for more nodes than SAMPLER_NODES=$samplers." >&2; exit 2; }

export HF_HOME HF_HUB_OFFLINE=1 VLLM_NO_USAGE_STATS=1
# A key for this job alone, kept out of the command lines that other accounts can list.
VLLM_API_KEY=$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')
export VLLM_API_KEY
# vLLM asks for the key only under /v1 and a few other paths. This middleware asks for it everywhere.
read -rd '' guard <<'PYTHON' || true
import os, secrets

class RequireKey:
    def __init__(self, app):
        self.app, self.expected = app, f"Bearer {os.environ['VLLM_API_KEY']}".encode()

    async def __call__(self, scope, receive, send):
        is_open = scope["type"] == "lifespan" or scope["path"] == "/health"
        if is_open or secrets.compare_digest(dict(scope["headers"]).get(b"authorization", b""), self.expected):
            await self.app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 401, "headers": []})
            await send({"type": "http.response.body", "body": b"Send this job's VLLM_API_KEY."})
PYTHON
# vLLM's processes open ports that take no key, so it gets no network. This passes it the HTTP requests alone.
read -rd '' relay <<'PYTHON' || true
import asyncio, contextlib, sys

async def copy(source, sink):
    with contextlib.suppress(OSError), contextlib.closing(sink):
        while data := await source.read(1 << 16):
            sink.write(data)
            await sink.drain()

async def join(requests, client):
    with contextlib.suppress(OSError), contextlib.closing(client):
        replies, server = await asyncio.open_unix_connection(sys.argv[3])
        await asyncio.gather(copy(requests, server), copy(replies, client))

async def main():
    await (await asyncio.start_server(join, sys.argv[1], sys.argv[2], backlog=4096)).serve_forever()

asyncio.run(main())
PYTHON
export guard relay port cards IMAGE VLLM_IMAGE SHARED

# Waits for one of $pids, drops it and returns its status. `wait -n` misses a process that has already ended.
next_to_end() {
    local at pid
    while true; do
        for at in "${!pids[@]}"; do
            pid=${pids[at]}
            kill -0 "$pid" 2>/dev/null || { unset 'pids[at]'; wait "$pid"; return; }
        done
        sleep 1
    done
}

sampler_node() {
    own=$(mktemp -d)
    trap 'kill $(jobs -p) 2>/dev/null; rm -rf "$own"' EXIT
    printf '%s\n' "$guard" >"$own/outrider_guard.py"
    ulimit -n hard
    apptainer exec --bind "$own" "$IMAGE" python -c "$relay" "${SAMPLER_HOST:-}" "$port" "$own/http" &
    pids=($!)
    VLLM_RPC_BASE_PATH=$own VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo \
        apptainer exec --nv --bind "$SHARED,$own" --net --network none "$VLLM_IMAGE" \
        sh -c 'PYTHONPATH=$0${PYTHONPATH:+:$PYTHONPATH} exec "$@"' "$own" \
        vllm serve "$@" --uds "$own/http" --middleware outrider_guard.RequireKey &
    pids+=($!)
    next_to_end
}

# Not torchrun, whose store listens on every interface and lets anyone redirect the processes.
trainer_node() {
    trap 'kill $(jobs -p) 2>/dev/null' EXIT
    pids=()
    for ((card = 0; card < cards; card++)); do
        RANK=$((SLURM_PROCID * cards + card)) LOCAL_RANK=$card OMP_NUM_THREADS=${OMP_NUM_THREADS:-1} \
            apptainer exec --nv --bind "$SHARED" "$IMAGE" outrider train "$@" &
        pids+=($!)
    done
    while ((${#pids[@]})); do
        next_to_end || exit
    done
}
# Slurm copies this script only to the first node, so the others are sent these functions.
on_each_node=(bash -c "$(declare -f next_to_end sampler_node trainer_node)"'; "$@"' bash)

# Whole weights need vLLM's development routes. Adapters do without them.
if [[ " ${vllm_flags[*]} " == *" --enable-lora "* ]]; then
    export VLLM_ALLOW_RUNTIME_LORA_UPDATING=1
else
    export VLLM_SERVER_DEV_MODE=1
fi

# This refuses a recipe that can't fit before any server starts, and tells which model it names.
plan=$(apptainer exec --nv --bind "$SHARED" "$IMAGE" \
    outrider train "$@" --dry-run --json --processes $((cards * ${#trainers[@]})))
model=$(sed -n 's/^  "model": "\(.*\)",$/\1/p' <<<"$plan")

# The same command resumes the run from its last checkpoint, on whichever nodes come next.
trap 'scontrol requeue "$SLURM_JOB_ID"; exit' USR1
meeting=$(mktemp -d "$(realpath "$SHARED")/.outrider-XXXXXXXX")
trap 'kill $(jobs -p) 2>/dev/null || true; rm -rf "$meeting"' EXIT

urls=() servers=()
for node in "${nodes[@]:0:samplers}"; do
    srun --nodes=1 --ntasks=1 --nodelist="$node" "${on_each_node[@]}" sampler_node \
        "$model" --tensor-parallel-size "$cards" --logprobs-mode processed_logprobs "${vllm_flags[@]}" &
    urls+=("http://$node:$port") servers+=($!)
done
for number in "${!urls[@]}"; do
    until curl --silent --fail --noproxy '*' --max-time 10 "${urls[number]}/health" >/dev/null; do
        kill -0 "${servers[number]}" 2>/dev/null || { echo "vLLM ended at ${urls[number]}." >&2; exit 1; }
        sleep 5
    done
done

with_commas() { local IFS=,; echo "$*"; }
export no_proxy NO_PROXY
no_proxy=$(with_commas "${nodes[@]}" "${no_proxy:-localhost}") NO_PROXY=$no_proxy
# The trainers find each other through a file that only this account can read.
export WORLD_SIZE=$((cards * ${#trainers[@]})) OUTRIDER_RENDEZVOUS=file://$meeting/store
((${#trainers[@]} > 1)) || export GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo
# In the background, since a shell hears no signal while it waits for a command in the foreground.
srun --nodes="${#trainers[@]}" --ntasks="${#trainers[@]}" --nodelist="$(with_commas "${trainers[@]}")" \
    --kill-on-bad-exit "${on_each_node[@]}" trainer_node "$@" \
    --set sampler.key_env=VLLM_API_KEY --set sampler.kind=vllm --set "sampler.urls=$(with_commas "${urls[@]}")" &
wait $!
