"""A stand-in for the Hugging Face hub on loopback, which the real `huggingface_hub` client talks to."""

import json
import threading
from base64 import b64decode
from contextlib import contextmanager
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

TOKEN, COMMIT = "hf_stand_in", "c" * 40


@contextmanager
def stand_in_hub(monkeypatch):
    """Yield its repositories by name, each with `private` and `files`. Weights arrive through Git LFS."""
    repositories, large = {}, {}

    def answer(path, body):
        match path.partition("?")[0].strip("/").split("/"):
            case ["api", "repos", "create"]:
                asked = json.loads(body)
                name = f"{asked['organization']}/{asked['name']}"
                private = asked.get("private") or asked.get("visibility") == "private"
                status = 409 if name in repositories else 200
                repositories.setdefault(name, {"private": private, "files": {}})
                return status, {"url": f"{url}/{name}"}
            case ["api", "validate-yaml"]:
                return 200, {}
            case ["api", "models", owner, name, "tree", *_]:
                files = repositories[f"{owner}/{name}"]["files"]
                return 200, [{"type": "file", "path": each, "size": 0, "oid": "0"} for each in files]
            case ["api", "models", _, _, "preupload", _]:
                modes = {
                    each["path"]: each["path"].endswith(".safetensors") for each in json.loads(body)["files"]
                }
                files = [
                    {"path": path, "uploadMode": "lfs" if is_large else "regular", "shouldIgnore": False}
                    for path, is_large in modes.items()
                ]
                return 200, {"files": files}
            case [_, _, "info", "lfs", "objects", "batch"]:
                objects = json.loads(body)["objects"]
                for each in objects:
                    each["actions"] = {"upload": {"href": f"{url}/large/{each['oid']}"}}
                return 200, {"transfer": "basic", "objects": objects}
            case ["large", oid]:
                large[oid] = body
                return 200, {}
            case ["api", "models", owner, name, "commit", _]:
                files = repositories[f"{owner}/{name}"]["files"]
                for line in map(json.loads, body.splitlines()):
                    value = line["value"]
                    if line["key"] == "deletedFile":
                        del files[value["path"]]
                    elif line["key"] != "header":
                        files[value["path"]] = (
                            large[value["oid"]] if "oid" in value else b64decode(value["content"])
                        )
                return 200, {"commitUrl": f"{url}/{owner}/{name}/commit/0", "commitOid": "0"}
            case ["api", "models", owner, name]:
                held = repositories[f"{owner}/{name}"]
                files = [{"rfilename": each} for each in held["files"]]
                return 200, {"id": f"{owner}/{name}", "private": held["private"], "siblings": files}
            case ["api", "datasets", owner, name, *_] if f"{owner}/{name}" in repositories:
                held = repositories[f"{owner}/{name}"]["files"]
                files = [{"rfilename": each, "size": len(content)} for each, content in held.items()]
                return 200, {"id": f"{owner}/{name}", "sha": COMMIT, "siblings": files}
            case ["datasets", owner, name, "resolve", commit, *file] if commit == COMMIT:
                return 200, repositories[f"{owner}/{name}"]["files"]["/".join(file)]
        return 404, {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            is_known = self.headers["Authorization"] == f"Bearer {TOKEN}" or self.command == "PUT"
            status, reply = answer(self.path, body) if is_known else (401, {"error": "Invalid token"})
            content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.send_header("ETag", sha256(content).hexdigest())
            self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            self.wfile.write(content * (self.command != "HEAD"))

        do_HEAD = do_POST = do_PUT = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield repositories
        finally:
            server.shutdown()
