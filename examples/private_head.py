"""A secret classifier's head on a public backbone, from training to a client over HTTP.

The client has the backbone already and runs it in the clear, so it downloads only kilobytes.
Needs the extra `serve` and `pip install transformers`, and fetches DistilBERT on the first run.
"""

import argparse
import subprocess
import sys
import tempfile

import torch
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
    """The public backbone, with an untrained head."""
    return AutoModelForSequenceClassification.from_pretrained(options.backbone, num_labels=2)


# The owner trains the head alone, and exports it as the model's only encrypted part.
torch.manual_seed(0)
model = classifier()
model.base_model.requires_grad_(False)
optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=1e-3)
batch = tokenizer(list(TICKETS), padding=True, return_tensors="pt")
for _ in range(30):
    optimizer.zero_grad()
    model(**batch, labels=torch.tensor(list(TICKETS.values()))).loss.backward()
    optimizer.step()

with tempfile.TemporaryDirectory() as folder:
    bundle = f"{folder}/topics.pcmm"
    pcmm.export(pcmm.convert(model, only="*classifier"), bundle)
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
