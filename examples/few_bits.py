"""Fine-tune a classifier for weights of 2 bits, which take far fewer additions than those of 8."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import pcmm_torch as pcmm

torch.manual_seed(0)
digits = load_digits()
x, labels = torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target)
seen, unseen = torch.randperm(len(x)).split(1200)


def train(model: nn.Module, epochs: int) -> nn.Module:
    optimizer = torch.optim.Adam(model.parameters())
    batches = [batch for _ in range(epochs) for batch in seen[torch.randperm(len(seen))].split(60)]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, len(batches))
    for batch in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(x[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    return model


model = train(nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10)), 15)
tuned = train(pcmm.prepare_qat(model, weight_bits=2), 10)

for title, private in {
    "8 bits": pcmm.convert(model, simulate=True),
    "2 bits": pcmm.convert(model, weight_bits=2, simulate=True),  # which gives an AccuracyWarning
    "2 bits, fine-tuned": pcmm.convert(tuned, simulate=True),  # it brings its bits with it
}.items():
    accuracy = (private(x[unseen]).argmax(1) == labels[unseen]).float().mean()
    additions = pcmm.summary(private, x[:1]).totals.additions
    print(f"{title}: {accuracy:.1%} right, {additions:,} additions a digit")
