"""Classify a sentence with DistilBERT from Hugging Face, with every linear layer encrypted.

Needs `pip install transformers`, and downloads 270 MB on the first run.
"""

import argparse

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import pcmm_torch as pcmm

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sentence", nargs="?", default="A joy to watch.")
parser.add_argument("--simulate", action="store_true", help="the same result, with no encryption")
options = parser.parse_args()

model = AutoModelForSequenceClassification.from_pretrained(NAME)
tokens = AutoTokenizer.from_pretrained(NAME)(options.sentence, return_tensors="pt")

private = pcmm.convert(model, simulate=options.simulate)
print(pcmm.summary(private, **tokens), end="\n\n", flush=True)

with torch.no_grad():
    for title, network in (("float", model), ("converted", private)):
        chance, label = network(**tokens).logits[0].softmax(0).max(0)
        print(f"{title}: {model.config.id2label[int(label)]} ({chance:.2%})")
