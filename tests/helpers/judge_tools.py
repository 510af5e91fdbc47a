"""Judges for tests: a tiny model that replies Yes or No, and a server on the loopback that replies as it is told."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

from tiny_models import CHAT_TEMPLATE, make_model, make_tokenizer, plain_logprobs

KEY = "made-up-key-0123456789"


def save_judge(folder, chat_template=CHAT_TEMPLATE, context=1024, seed=0):
    """A random Llama, wired to reply Yes or No and stop. Which one depends on its prompt. It closes any <think>."""
    import torch

    tokenizer, model = make_tokenizer(chat_template=chat_template), make_model(context=context, seed=seed)
    tokenizer.add_tokens(["Yes", "No", "<think>", "</think>"])
    tokenizer.add_special_tokens({"additional_special_tokens": ["%%turn%%"]})
    yes, no, opening, closing = tokenizer.convert_tokens_to_ids(["Yes", "No", "<think>", "</think>"])
    embeddings, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    with torch.no_grad():
        # The first three dimensions carry the last token's kind, untouched by the layers.
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight[:3] = layer.mlp.down_proj.weight[:3] = 0
        embeddings[:, :3], head[:, :3] = torch.tensor([1.0, 0, 0]), 0
        embeddings[[yes, no], 1] = embeddings[opening, 2] = 1
        head[[yes, no], 0], head[tokenizer.eos_token_id, 1], head[closing, 2] = 20, 80, 80
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(Path(folder).resolve())


def plain_p_yes(model, tokenizer, messages, then=""):
    """P(yes) / (P(yes) + P(no)) from a plain pass, over every token of the vocabulary that spells one of them."""
    import numpy as np

    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False) + then
    chances = np.exp(plain_logprobs(model, tokenizer(text, add_special_tokens=False).input_ids)[-1])
    words = [tokenizer.decode([token]).strip().lower() for token in range(len(tokenizer))]
    yes, no = (sum(p for p, word in zip(chances, words, strict=False) if word == w) for w in ("yes", "no"))
    return yes / (yes + no)


def shown(request):
    """The object that a request puts under judgement."""
    return json.loads(request["messages"][-1]["content"].split("\n\n")[-2])


def completion(text, tokens=None, finish_reason="stop", refusal=None):
    """`tokens` pairs each with the log-probabilities of the likeliest."""
    content = [
        {
            "token": token,
            "logprob": 0,
            "top_logprobs": [{"token": t, "logprob": p} for t, p in rivals.items()],
        }
        for token, rivals in tokens or ()
    ]
    choice = {
        "message": {"role": "assistant", "content": text, "refusal": refusal},
        "finish_reason": finish_reason,
        "logprobs": tokens and {"content": content},
    }
    return 200, {"choices": [choice], "usage": {"total_tokens": 50}}, {}


def failure(status, message="No.", code=None, **headers):
    """Unless it has headers of its own, it asks for a retry at once."""
    return status, {"error": {"message": message, "code": code}}, headers or {"retry-after-ms": "1"}


@contextmanager
def chat_server(reply, models=("stub",)):
    """Yields its `url`, and the `requests` and `keys` that came. `reply` maps a request to a text or a response."""
    state = SimpleNamespace(requests=[], keys=[], reply=reply)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send(200, {"data": [{"id": name} for name in models]}, {})

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            state.requests.append(request)
            state.keys.append(self.headers["authorization"])
            response = state.reply(request) if self.path == "/v1/chat/completions" else failure(404)
            self.send(*(completion(response) if isinstance(response, str) else response))

        def send(self, status, body, headers):
            data = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            for name, value in {
                "content-type": "application/json",
                "content-length": len(data),
                **headers,
            }.items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        state.url = f"http://127.0.0.1:{server.server_port}/v1"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield state
        finally:
            server.shutdown()
            thread.join()
