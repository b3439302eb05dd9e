"""A vLLM server that a training starts on its own card. The two take turns with the card's memory."""

import asyncio
import json
import logging
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from outrider.core.errors import OutriderError, PolicyError
from outrider.devices import open_device
from outrider.inference.backend import Weights
from outrider.inference.connection import ServerConnection, TransientError
from outrider.inference.policy import Completion, Sampling
from outrider.inference.servers.lora import LOAD_TIMEOUT
from outrider.inference.servers.vllm import Vllm
from outrider.models.loading import ModelInfo, ModelSource
from outrider.training.config import TrainConfig
from outrider.training.learner import Learner
from outrider.training.memory import GIB

logger = logging.getLogger(__name__)

URL = "http://localhost"
"""Only a name: requests go to a Unix socket."""
RANKS = 1, 8, 16, 32, 64, 128, 256, 320, 512
START_SECONDS, STOP_SECONDS = 1800.0, 10.0
VARIABLES = {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Even on one card, its engine forms process groups that listen.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_ROOM_FOR_THE_PROBE = 1024
# vLLM's engine is a process that would outlive its server. So a shell in their group waits for the
# trainer's end of a pipe to close, as it does after any death, and then removes the folder and the group.
_TETHER = 'exec 3<&0 </dev/null; { read -r _ <&3; rm -rf "$0"; kill -s KILL 0; } & exec "$@" 3<&-'


def starts_vllm(config: TrainConfig) -> bool:
    return config.sampler.kind == "vllm" and not config.sampler.urls


def check_vllm(config: TrainConfig) -> None:
    """Refuse a machine that can't start the server that the config asks for, before any long work."""
    if starts_vllm(config):
        _find_program()
        _card_memory(open_device(config.device))


class ManagedVllm(Vllm):
    """The first `wake` starts it. Its key does not guard /sleep or /collective_rpc, so it has no port."""

    can_restart = False

    def __init__(self, learner: Learner, config: TrainConfig, log: Path) -> None:
        self.model_info = ModelInfo(learner.model.base, learner.model.yarn, learner.model.format.options)
        super().__init__(URL, None, None, self.model_info)
        self._learner, self._config, self._log = learner, config, log
        # A socket's path holds 107 bytes, and the names of vLLM's own take 37.
        parent = None if len(os.fsencode(tempfile.gettempdir())) <= 50 else "/tmp"
        self._private = tempfile.TemporaryDirectory(prefix="outrider-", dir=parent)
        self._socket, self._key = Path(self._private.name, "http"), secrets.token_hex(32)
        self._connection = ServerConnection(URL, self._key, socket=self._socket)
        self.address = f"vLLM (whose log is {log})"
        self._process: subprocess.Popen[bytes] | None = None
        self._is_asleep, self._using_the_card = False, asyncio.Lock()

    async def wake(self) -> None:
        if self._process is None:
            await self._start()
        elif self._is_asleep:
            torch.cuda.empty_cache()
            await self._order("wake_up", "did not wake, perhaps because another program took its memory")
            self._is_asleep = False
        else:
            await self.require_alive()

    async def sleep(self) -> None:
        """Have it move its weights to the CPU and drop its cache."""
        async with self._using_the_card:
            if not self._is_asleep:
                self._is_asleep = True
                await self._order("sleep", "did not go to sleep")

    async def require_alive(self) -> None:
        try:
            await self.ping()
        except PolicyError:
            raise self._error("stopped answering") from None

    async def load(self, weights: Weights) -> None:
        # The pool reloads a back end that it doubts. vLLM would obey, and write to memory that it gave up.
        async with self._using_the_card:
            if self._is_asleep:
                raise TransientError(f"{self.address} is asleep")
            await super().load(weights)

    async def generate(self, prompt: Sequence[int], sampling: Sampling, weights: Weights) -> Completion:
        try:
            return await super().generate(prompt, sampling, weights)
        except TransientError:
            await self.require_alive()  # Nobody would restart it, so the pool must not wait for that.
            raise

    def stop(self) -> None:
        if process := self._process:
            try:
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(STOP_SECONDS)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.communicate()
        self._private.cleanup()

    async def _start(self) -> None:
        process, deadline = self._launch(), time.monotonic() + START_SECONDS
        logger.info("Starting vLLM, which may take minutes. Its log is %s.", self._log)
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(PolicyError):
                return await self.ping()
            await asyncio.sleep(0.2)
        raise self._error(f"did not start in {START_SECONDS:g} s")

    def _launch(self) -> subprocess.Popen[bytes]:
        program, model = _find_program(), self._learner.model
        command = [str(program), "serve", model.base, *self._flags()]
        card, visible = model.device.index or 0, os.environ.get("CUDA_VISIBLE_DEVICES")
        variables = VARIABLES | {
            "VLLM_API_KEY": self._key,
            "VLLM_RPC_BASE_PATH": self._private.name,
            "CUDA_VISIBLE_DEVICES": visible.split(",")[card].strip() if visible else str(card),
            # It compiles kernels with programs from its own environment, which may not be activated.
            "PATH": os.pathsep.join([str(program.resolve().parent), *os.get_exec_path()]),
        }
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", _TETHER, self._private.name, *command],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=os.environ | variables,
                start_new_session=True,
            )
        return self._process

    def _flags(self) -> list[str]:
        model = self._learner.model
        longest = max(self._config.limits.max_context_tokens, _ROOM_FOR_THE_PROBE)
        # Its LoRA kernels take only 16 bits, which `auto` chooses to suit the model and the card.
        is_suited = model.is_fully_trained or model.dtype != torch.float32
        flags = [
            f"--uds={self._socket}",
            f"--dtype={str(model.dtype).removeprefix('torch.') if is_suited else 'auto'}",
            f"--max-model-len={min(longest, model.window or longest)}",
            f"--gpu-memory-utilization={self._memory_share():.3f}",
            "--enable-sleep-mode",
            "--logprobs-mode=processed_logprobs",
            "--generation-config=vllm",  # A model's own may cap the length of every reply.
            "--disable-uvicorn-access-log",
        ]
        if not model.is_fully_trained:
            # An adapter that came with the model keeps its rank, whatever the settings say.
            rank = min(len(weight) for name, weight in model.trainable().items() if "lora_A" in name)
            if rank > RANKS[-1]:
                raise OutriderError(f"vLLM takes adapters up to rank {RANKS[-1]}: lower lora.rank")
            flags += ["--enable-lora", f"--max-lora-rank={min(each for each in RANKS if each >= rank)}"]
        if model.yarn:
            text = (whole := ModelSource(model.base, model.yarn).config).get_text_config()
            changes = {"rope_parameters": text.rope_parameters, "max_position_embeddings": model.window}
            flags.append(
                f"--hf-overrides={json.dumps(changes if text is whole else {'text_config': changes})}"
            )
        return flags

    def _memory_share(self) -> float:
        """It takes the same again at every waking, when the trainer also holds Adam's two moments."""
        model, state = self._learner.model, self._learner.optimizer.state()
        moments = 8 * sum(weight.numel() for weight in model.trainable().values())
        restored = sum(moment.nbytes for name, moment in state.items() if "exp_avg" in name)
        free, total = _card_memory(model.device)
        # The rest is for its CUDA context, the trainer's probe, and the allocators' gaps.
        room = 0.9 * (free - moments + restored) - GIB
        if room < (weights := sum(weight.nbytes for weight in model.network.parameters())):
            raise OutriderError(
                f"vLLM needs {weights / GIB:.1f} GiB for its copy of the weights, and the card has "
                f'{max(room, 0) / GIB:.1f} beside the trainer: set sampler.kind = "embedded"'
            )
        return room / total

    async def _order(self, route: str, problem: str) -> None:
        with suppress(TransientError):
            if (await self._connection.request(route, {}, LOAD_TIMEOUT)).ok:
                return
        raise self._error(problem)

    def _error(self, problem: str) -> PolicyError:
        if self._process and (status := self._process.poll()) is not None:
            problem = f"ended with status {status}" if status >= 0 else f"was killed by signal {-status}"
        return PolicyError(f"vLLM {problem}: see {self._log}. The same command resumes the run")


def _find_program() -> Path:
    if found := shutil.which("vllm", path=Path(sys.executable).parent) or shutil.which("vllm"):
        return Path(found)
    raise OutriderError(
        'sampler.kind = "vllm" starts the program `vllm`, which is neither beside this Python nor on PATH: '
        "install it with `uv tool install vllm` or `pipx install vllm`, or give a server's sampler.urls"
    )


def _card_memory(device: torch.device) -> tuple[int, int]:
    """Return the bytes that another process could have, and the card's size."""
    if device.type != "cuda":
        raise OutriderError(
            f"vLLM can take turns with the trainer only on a CUDA card, and the device is {device}: "
            'set sampler.kind = "embedded", or give a server\'s sampler.urls'
        )
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)
