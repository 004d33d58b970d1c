"""A secret LoRA adapter on a public backbone, from training to a client over HTTP.

The client has the backbone already and runs it in the clear, so it downloads only kilobytes.
Needs the extra `serve` and `pip install peft`, and fetches DistilBERT on the first run.
"""

import argparse
import subprocess
import sys
import tempfile

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import pcmm_torch as pcmm

TOPICS = ["billing", "delivery"]
TICKETS = {
    "I was charged twice for one order.": 0,
    "Please refund the fee on my card.": 0,
    "The invoice shows the wrong amount.": 0,
    "Why did my payment fail?": 0,
    "My parcel has not arrived.": 1,
    "The courier left the box at the wrong door.": 1,
    "When will my package be shipped?": 1,
    "The truck with my order is three days late.": 1,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("ticket", nargs="?", default="The courier never brought my package.")
parser.add_argument("--backbone", default="distilbert/distilbert-base-uncased")
options = parser.parse_args()
tokenizer = AutoTokenizer.from_pretrained(options.backbone)


def classifier() -> torch.nn.Module:
    """The public backbone, with an untrained adapter and head."""
    backbone = AutoModelForSequenceClassification.from_pretrained(options.backbone, num_labels=2)
    adapter = LoraConfig(task_type="SEQ_CLS", r=4, lora_alpha=8, target_modules=["v_lin"])
    return get_peft_model(backbone, adapter)


# The owner trains the adapter and the head, and encrypts those alone. Merging the adapter would
# change the backbone's weights, which the client would then have to fetch.
torch.manual_seed(0)
model = classifier()
optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=1e-3)
batch = tokenizer(list(TICKETS), padding=True, return_tensors="pt")
for _ in range(15):
    optimizer.zero_grad()
    model(**batch, labels=torch.tensor(list(TICKETS.values()))).loss.backward()
    optimizer.step()

with tempfile.TemporaryDirectory() as folder:
    bundle = f"{folder}/topics.pcmm"
    pcmm.export(pcmm.convert(model, only=["*.lora_*", "*classifier"]), bundle)
    command = [sys.executable, "-m", "pcmm_torch", "serve", bundle, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = next(line for line in server.stdout if line.startswith("Address")).split()[1]

            # The client needs the address and the public model. Its text never leaves it.
            private = pcmm.load(address, model=classifier())
            tokens = tokenizer(options.ticket, return_tensors="pt")
            with torch.no_grad():
                chances = private(**tokens).logits[0].softmax(0)
        finally:
            server.terminate()

with torch.no_grad():
    difference = (chances - model(**tokens).logits[0].softmax(0)).abs().max()
print(f"topic: {TOPICS[chances.argmax()]} ({chances.max():.1%})")
print(f"difference from float: {difference:.1e}")
