"""Count the replies of a greedy evaluation that llama.cpp or Ollama repeats from the model's GGUF export."""

import argparse

import httpx
from transformers import AutoTokenizer

from outrider import read_episodes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("evaluation", help="a run of `eval --precision fp32`")
    parser.add_argument("export", help="the folder of `export --gguf`")
    parser.add_argument("url", help="the server that has it as `agent`, such as http://127.0.0.1:8080")
    given = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(given.export)
    same = []
    with httpx.Client(base_url=given.url, timeout=300, trust_env=False) as server:
        for episode in read_episodes(given.evaluation):
            sampled, messages = (span.ids for span in episode.spans if span.sampled), []
            for message in episode.messages:
                text = message.content
                if message.role == "assistant":
                    ids = next(sampled)
                    text = tokenizer.decode(ids, skip_special_tokens=True)
                    body = {"model": "agent", "messages": messages, "temperature": 0, "max_tokens": len(ids)}
                    reply = server.post("/v1/chat/completions", json=body).raise_for_status().json()
                    same.append(reply["choices"][0]["message"]["content"] == text)
                if message.role != "system":  # The export's template has the instructions.
                    messages.append({"role": message.role, "content": text})
    print(f"{sum(same)} of {len(same)} replies are the same.")


if __name__ == "__main__":
    main()
