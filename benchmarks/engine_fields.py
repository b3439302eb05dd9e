"""Hold the vLLM and SGLang stand-ins' fields, routes, flags and variables against those projects' source.

    pip download --no-deps --only-binary :all: --python-version 3.12 vllm==0.35.0 sglang==1.0.1
    python benchmarks/engine_fields.py vllm-*.whl sglang-*.whl

The wheels are read, and never installed or run. This checks names, not behaviour.
"""

import ast
import sys
from pathlib import Path
from zipfile import ZipFile

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.engine_servers import FIELDS, SglangServer, StartedVllm

from outrider.training.vllm import RANKS, VARIABLES

VLLM_PROTOCOL = "vllm/entrypoints/openai/completion/protocol.py"
SGLANG_REQUESTS = "sglang/srt/managers/io_struct.py"
ADAPTER = {"lora_name", "lora_path"}
FLAGS = {*StartedVllm.options, *StartedVllm.switches}
# These are made from the names of a class's fields, and the rest are spelled out.
FRONT_FLAGS = {"--uds", "--disable-uvicorn-access-log"}
OTHER_FIELDS = {"FrontendArgs": {flag[2:].replace("-", "_") for flag in FRONT_FLAGS}}
CLASSES = {
    "FrontendArgs": "vllm/entrypoints/common/cli_args.py",
    "CompletionRequest": VLLM_PROTOCOL,
    "CompletionResponseChoice": VLLM_PROTOCOL,
    "CompletionLogProbs": VLLM_PROTOCOL,
    "LoadLoRAAdapterRequest": "vllm/entrypoints/serve/lora/protocol.py",
    "TokenizeCompletionRequest": "vllm/entrypoints/serve/tokenize/protocol.py",
    "TokenizeRequest": "sglang/srt/entrypoints/openai/protocol.py",
    "UpdateWeightFromDiskReqInput": SGLANG_REQUESTS,
    "GenerateReqInput": SGLANG_REQUESTS,
    "LoadLoRAAdapterReqInput": SGLANG_REQUESTS,
    "SamplingParams": "sglang/srt/sampling/sampling_params.py",
}
# Routes, flags, variables, values, and the keys of replies that are built as plain dictionaries.
STRINGS = {
    "vllm/entrypoints/": {*StartedVllm.routes},
    "vllm/engine/arg_utils.py": FLAGS - FRONT_FLAGS,
    "vllm/envs.py": {"VLLM_API_KEY", "VLLM_RPC_BASE_PATH", *(name for name in VARIABLES if "VLLM" in name)},
    "vllm/config/model.py": {"processed_logprobs", "vllm"},
    "sglang/srt/entrypoints/http_server.py": {*SglangServer.routes},
    "sglang/srt/managers/tokenizer_manager.py": {
        *("output_ids", "meta_info", "finish_reason", "prompt_tokens"),
        *("output_token_logprobs", "output_top_logprobs"),
    },
}


def declared(source: bytes, name: str) -> set[str]:
    [found] = (
        node for node in ast.parse(source).body if isinstance(node, ast.ClassDef) and node.name == name
    )
    return {ast.unparse(line.target) for line in found.body if isinstance(line, ast.AnnAssign)}


def main(paths: list[str]) -> int:
    wheels = {
        name: wheel for wheel in map(ZipFile, paths) for name in wheel.namelist() if name.endswith(".py")
    }
    results = []
    for name, path in CLASSES.items():
        ours = set(FIELDS[name].split()) if name in FIELDS else OTHER_FIELDS.get(name, ADAPTER)
        results.append((name, ours, ours - declared(wheels[path].read(path), name)))
    for place, ours in STRINGS.items():
        source = "".join(
            wheel.read(name).decode() for name, wheel in wheels.items() if name.startswith(place)
        )
        results.append((place, ours, {text for text in ours if f'"{text}"' not in source}))
    ranks = f"MaxLoRARanks = Literal{list(RANKS)}"
    is_same = ranks in wheels[path := "vllm/config/lora.py"].read(path).decode()
    results.append((path, {ranks}, set() if is_same else {ranks}))
    for name, ours, missing in results:
        print(f"{name}: {len(ours) - len(missing)} of {len(ours)} found", *sorted(missing))
    return int(any(missing for _, _, missing in results))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if len(sys.argv) == 3 else __doc__)
