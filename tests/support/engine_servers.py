"""Stand-ins for vLLM 0.35.0 and SGLang 1.0.1: real HTTP on loopback, over stock Transformers.

They keep the traps: defaults that distort sampling, raw or tempered log-probabilities, a prefix cache that
outlives weights, and adapters whose stray weights are skipped. `benchmarks/engine_fields.py` holds their
fields and routes against those projects' source.
"""

import argparse
import copy
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import safetensors.torch
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

_COMMON = "temperature top_p top_k min_p frequency_penalty presence_penalty repetition_penalty ignore_eos"
_COMMON += " stop stop_token_ids skip_special_tokens"
FIELDS = {
    "CompletionRequest": f"{_COMMON} model prompt max_tokens seed logprobs watermarking cache_salt"
    " return_token_ids return_tokens_as_token_ids",
    "CompletionResponseChoice": "index text logprobs finish_reason stop_reason token_ids",
    "CompletionLogProbs": "token_logprobs tokens top_logprobs",
    "TokenizeCompletionRequest": "model prompt add_special_tokens",
    "TokenizeRequest": "model prompt add_special_tokens",
    "UpdateWeightFromDiskReqInput": "model_path",
    "GenerateReqInput": "input_ids sampling_params return_logprob top_logprobs_num lora_path cache_salt",
    "SamplingParams": f"{_COMMON} max_new_tokens sampling_seed",
}
_GENERATION_CONFIG = {"temperature": 0.7, "top_k": 2, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 1.1}


def known(kind, fields):
    """The real servers ignore a misspelled field. Here it fails the test."""
    assert set(fields) <= set(FIELDS[kind].split())
    return fields


def merged(base, adapter):
    """Add a LoRA folder to a copy of the weights by hand."""
    model, config = copy.deepcopy(base), json.loads(Path(adapter, "adapter_config.json").read_text())
    factors = safetensors.torch.load_file(Path(adapter, "adapter_model.safetensors"))
    for name, module in model.named_modules():
        if (down := factors.get(f"base_model.model.{name}.lora_A.weight")) is not None:
            up = factors[f"base_model.model.{name}.lora_B.weight"]
            module.weight.data += config["lora_alpha"] / config["r"] * up @ down
    return model


class StandIn:
    """`alter` may change a successful generation's reply, or return a status and a body in its place."""

    lock_type = staticmethod(threading.Lock)

    def __init__(self, folder, *, window=4096, tempered=None, max_rank=16):
        self.name, self.window, self.max_rank = str(folder), window, max_rank
        self.tempered = self.tempers_by_default if tempered is None else tempered
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.alter, self.bodies, self.cache_hits, self._port = lambda reply: None, [], 0, 0

    def __enter__(self):
        """Start afresh, on the port that it had before."""
        self.model = AutoModelForCausalLM.from_pretrained(self.name, dtype=torch.float32)
        self.listed_as = self.name
        self.adapters, self._cache, stand_in, lock = {}, {}, self, self.lock_type()

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
                action = stand_in.routes.get(self.path)
                with lock, torch.no_grad():
                    status, reply = stand_in.refusal(self.path, self.headers) or (
                        getattr(stand_in, action)(body) if action else (404, {"detail": "Not Found"})
                    )
                self.send_response(status)
                self.end_headers()
                self.wfile.write((reply if isinstance(reply, str) else json.dumps(reply)).encode())

            do_GET = do_POST

            def log_message(self, *arguments):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 128

        self._server = Server(("127.0.0.1", self._port), Handler)
        self._port = self._server.server_port
        self.url = f"http://127.0.0.1:{self._port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()

    def replace_weights(self, adapter):
        """As a trainer does, under the same name, and without flushing the cache."""
        self.model = merged(self.model, adapter)

    def refusal(self, route, headers):
        """Return a status and a body, if the request is not to reach its route."""

    def health(self, body):
        return 200, ""

    def tokenize(self, body):
        known("TokenizeRequest", known("TokenizeCompletionRequest", body))
        special = body.get("add_special_tokens", True)
        return 200, {"tokens": self.tokenizer.encode(body["prompt"], add_special_tokens=special)}

    def models(self, body):
        cards = [{"id": name, "max_model_len": None} for name in self.adapters]
        return 200, {"data": [{"id": self.listed_as, "max_model_len": self.window}, *cards]}

    def _load(self, body):
        """Return why the adapter is refused, if it is."""
        if body["lora_name"] in self.adapters:
            return "it is already loaded"
        if json.loads(Path(body["lora_path"], "adapter_config.json").read_text())["r"] > self.max_rank:
            return f"LoRA rank is greater than max_lora_rank {self.max_rank}"
        self.adapters[body["lora_name"]] = merged(self.model, body["lora_path"])
        return None

    def _sample(self, adapter, salt, prompt, limit, seed, settings):
        """Return the ids, a row of log-probabilities for each, and the stop string or id that matched."""
        model, settings = self.adapters.get(adapter, self.model), _GENERATION_CONFIG | settings
        key = adapter, salt, tuple(prompt[:-1])
        self.cache_hits += key in self._cache
        if key not in self._cache:
            self._cache[key] = DynamicCache()
            if prompt[:-1]:
                model(torch.tensor([prompt[:-1]]), cache=self._cache[key])
        past, ids, rows = copy.deepcopy(self._cache[key]), [], []
        dice, temperature = torch.Generator().manual_seed(seed), settings["temperature"]
        while len(ids) < limit:
            logits = model(torch.tensor([(prompt + ids)[-1:]]), cache=past).logits[0, -1]
            odds = _truncated(logits / (temperature or 1), prompt + ids, settings)
            ids.append(int(torch.multinomial(odds, 1, generator=dice) if temperature else odds.argmax()))
            rows.append(odds.log() if self.tempered else logits.log_softmax(-1))
            if ids[-1] in (self.tokenizer.eos_token_id, *settings.get("stop_token_ids", ())):
                return ids, rows, ids[-1]
            text = self.tokenizer.decode(ids, skip_special_tokens=settings.get("skip_special_tokens", True))
            if matched := next((stop for stop in settings.get("stop", ()) if stop in text), None):
                return ids, rows, matched
        return ids, rows, None


def _truncated(logits, seen, settings):
    penalty = settings["repetition_penalty"]
    logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    odds, order = logits.softmax(-1).sort(descending=True)
    kept = odds >= settings["min_p"] * odds[0]
    if settings["top_p"] < 1:
        kept &= odds.cumsum(0) - odds < settings["top_p"]
    if settings["top_k"] > 0:
        kept[settings["top_k"] :] = False
    return torch.zeros_like(odds).scatter(0, order, odds * kept / (odds * kept).sum())


class VllmServer(StandIn):
    tempers_by_default = False
    routes = {  # noqa: RUF012
        "/health": "health",
        "/v1/models": "models",
        "/tokenize": "tokenize",
        "/collective_rpc": "replace",
        "/v1/completions": "generate",
        "/v1/load_lora_adapter": "load",
        "/v1/unload_lora_adapter": "unload",
    }

    def load(self, body):
        refusal = self._load(body)
        return (500, {"error": {"message": refusal}}) if refusal else (200, "Success: LoRA adapter added.")

    def replace(self, body):
        assert body["method"] == "reload_weights"
        self.model = AutoModelForCausalLM.from_pretrained(body["kwargs"]["weights_path"], dtype=torch.float32)
        return 200, {"results": [None]}

    def unload(self, body):
        return (200, "Success") if self.adapters.pop(body["lora_name"], None) else (404, {"error": {}})

    def generate(self, body):
        self.bodies.append(known("CompletionRequest", body))
        name, prompt, limit = body["model"], body["prompt"], body.get("max_tokens", 16)
        if name != self.name and name not in self.adapters:
            return 404, {"error": {"message": f"The model `{name}` does not exist.", "type": "NotFoundError"}}
        if len(prompt) + limit > self.window:
            return 400, {
                "error": {"message": f"This model's maximum context length is {self.window} tokens."}
            }
        ids, rows, matched = self._sample(name, body.get("cache_salt"), prompt, limit, body["seed"], body)
        tops = [row.topk(body["logprobs"]) for row in rows]
        logprobs = {
            "token_logprobs": [float(row[id]) for id, row in zip(ids, rows, strict=True)],
            "tokens": [f"token_id:{id}" if body.get("return_tokens_as_token_ids") else "?" for id in ids],
            "top_logprobs": [
                {f"token_id:{int(id)}": float(row[id]) for id in [sampled, *top.indices]}
                for sampled, row, top in zip(ids, rows, tops, strict=True)
            ],
        }
        choice = {
            "index": 0,
            "text": self.tokenizer.decode(ids, skip_special_tokens=True),
            "logprobs": known("CompletionLogProbs", logprobs),
            "finish_reason": "length" if matched is None else "stop",
            "stop_reason": None if matched == self.tokenizer.eos_token_id else matched,
            "token_ids": ids if body.get("return_token_ids") else None,
        }
        reply = {
            "choices": [known("CompletionResponseChoice", choice)],
            "usage": {"prompt_tokens": len(prompt)},
        }
        return self.alter(reply) or (200, reply)


class StartedVllm(VllmServer):
    """The engine behind `vllm_program.py`, which is set up by that program's command line and variables.

    The real one would hang or crash if it were used while asleep. This one refuses, and notes the route.
    """

    routes = VllmServer.routes | {"/sleep": "sleep", "/wake_up": "wake"}
    switches = "--enable-sleep-mode", "--enable-lora", "--disable-uvicorn-access-log"
    options = (
        *("--uds", "--dtype", "--max-model-len", "--gpu-memory-utilization", "--logprobs-mode"),
        *("--generation-config", "--max-lora-rank", "--hf-overrides"),
    )

    def start(self, arguments, variables, processes):
        parser = argparse.ArgumentParser(allow_abbrev=False)
        for name in "command", "model", *self.options:
            parser.add_argument(name)
        for name in self.switches:
            parser.add_argument(name, action="store_true")
        self.flags = flags = parser.parse_args(arguments)
        assert (flags.command, flags.model) == ("serve", self.name)
        self.arguments, self.variables, self.processes = arguments, variables, processes
        self.window, self.tempered = int(flags.max_model_len), flags.logprobs_mode == "processed_logprobs"
        takes_adapters = flags.enable_lora and variables.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING") == "1"
        self.max_rank = int(flags.max_lora_rank) if takes_adapters else 0
        self.model = AutoModelForCausalLM.from_pretrained(self.name, **json.loads(flags.hf_overrides or "{}"))
        self.adapters, self.is_asleep, self.naps, self.disturbed = {}, False, 0, []

    def refusal(self, route, headers):
        if route == "/":
            self.start(**json.loads(headers["Started"]))
            return 200, ""
        if route.startswith("/v1") and headers["Authorization"] != f"Bearer {self.variables['VLLM_API_KEY']}":
            return 401, {"error": "Unauthorized"}
        is_for_developers = route in ("/sleep", "/wake_up", "/collective_rpc")
        if is_for_developers and self.variables.get("VLLM_SERVER_DEV_MODE") != "1":
            return 404, {"detail": "Not Found"}
        if self.is_asleep and self.routes[route] in ("generate", "load", "unload", "replace"):
            self.disturbed.append(route)
            return 400, {"error": {"message": "asleep"}}
        return None

    def sleep(self, body):
        assert self.flags.enable_sleep_mode
        self.is_asleep, self.naps = True, self.naps + 1
        return 200, {"status": "sleeping", "level": 1}

    def wake(self, body):
        self.is_asleep = False
        return 200, {"status": "awake", "tags": None}


class SglangServer(StandIn):
    tempers_by_default = True
    routes = {  # noqa: RUF012
        "/v1/models": "models",
        "/tokenize": "tokenize",
        "/update_weights_from_disk": "replace",
        "/generate": "generate",
        "/load_lora_adapter": "load",
        "/unload_lora_adapter": "unload",
    }

    def load(self, body):
        refusal = self._load(body)
        return 400 if refusal else 200, {"success": not refusal, "error_message": refusal}

    def replace(self, body):
        self.listed_as = known("UpdateWeightFromDiskReqInput", body)["model_path"]
        self.model = AutoModelForCausalLM.from_pretrained(self.listed_as, dtype=torch.float32)
        return 200, {"success": True}

    def unload(self, body):
        return 200 if self.adapters.pop(body["lora_name"], None) else 400, {}

    def generate(self, body):
        self.bodies.append(known("GenerateReqInput", body))
        settings, prompt = known("SamplingParams", body["sampling_params"]), body["input_ids"]
        name, limit, seed = (
            body.get("lora_path"),
            settings.get("max_new_tokens", 128),
            settings["sampling_seed"],
        )
        if settings.get("top_k") == 0:
            return 400, {"error": "top_k must be -1 (disable) or at least 1"}
        if name and name not in self.adapters:
            return 400, {"error": {"message": f"Got LoRA adapter that has never been loaded: {name}"}}
        if len(prompt) + limit > self.window or len(prompt) > self.window - 6:
            return 400, {
                "error": {"message": f"This model's maximum context length is {self.window} tokens."}
            }
        ids, rows, matched = self._sample(name, body.get("cache_salt"), prompt, limit, seed, settings)
        reason = (
            {"type": "length", "length": limit} if matched is None else {"type": "stop", "matched": matched}
        )
        meta = {"finish_reason": reason, "prompt_tokens": len(prompt)}
        if body.get("return_logprob"):
            meta["output_token_logprobs"] = [
                [float(row[id]), id, None] for id, row in zip(ids, rows, strict=True)
            ]
        if top := body.get("top_logprobs_num"):
            meta["output_top_logprobs"] = [
                [[float(row[id]), int(id), None] for id in row.topk(top).indices] for row in rows
            ]
        reply = {
            "text": self.tokenizer.decode(ids, skip_special_tokens=True),
            "output_ids": ids,
            "meta_info": meta,
        }
        return self.alter(reply) or (200, reply)


STAND_INS = {"vllm": VllmServer, "sglang": SglangServer}
