"""Run a Hugging Face model on a device. Its weights go by name, through the worker's cache, and its tokens stream back.

Needs fleetrpc[arrays,remote] and huggingface_hub here, and torch and transformers on the worker.
"""

import json
from pathlib import Path

from huggingface_hub import snapshot_download

from fleetrpc.client import LocalFleet

PROMPT = "One, two, three, four,"


class Writer:
    """It lives on the worker, so that is where its imports are."""

    def __init__(self, config, tokenizer, weights):
        import torch
        from tokenizers import Tokenizer
        from transformers import AutoConfig, AutoModelForCausalLM

        self.tokenizer = Tokenizer.from_str(tokenizer)
        self.model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)).eval()
        state = {name: torch.from_dlpack(each) for name, each in weights.items()}
        self.model.load_state_dict(state, strict=False, assign=True)
        self.model.tie_weights()

    def stream(self, prompt, count):
        import torch

        tokens, cache = torch.tensor([self.tokenizer.encode(prompt).ids]), None
        for _ in range(count):
            with torch.no_grad():
                step = self.model(tokens, past_key_values=cache)
            tokens, cache = step.logits[:, -1:].argmax(-1), step.past_key_values
            yield self.tokenizer.decode(tokens[0].tolist())


files = ["config.json", "tokenizer.json", "model.safetensors"]
folder = Path(snapshot_download("distilbert/distilgpt2", allow_patterns=files))

with LocalFleet(workers=1) as fleet, fleet.connect() as tracker, tracker.request(fleet.key) as session:
    session.params.load(folder / "model.safetensors")
    names = session.params.names()
    weights = dict(zip(names, session.params.by_name(names), strict=True))
    config, tokenizer = (folder / "config.json").read_text(), (folder / "tokenizer.json").read_text("utf-8")
    writer = session.remote(Writer)(json.loads(config), tokenizer, weights)
    print(PROMPT, end="")
    for piece in writer.stream(PROMPT, 8):
        print(piece, end="", flush=True)
    print()
