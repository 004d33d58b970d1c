"""Times one workload or model with whichever release is in the working directory, as JSON.

`compact.py` runs this file under two releases, so it imports only what the first one has too.
"""

import inspect
import json
import sys
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import nn

import pcmm_torch as pcmm
from benchmarks import pretrained

HAS_COMPACT = "compact" in inspect.signature(pcmm.convert).parameters


def seconds_of(call: Callable[[], object]) -> float:
    start = time.process_time()
    call()
    return time.process_time() - start


def workload(rows: int, inner: int, columns: int) -> dict[str, float]:
    if HAS_COMPACT:
        from pcmm_torch.cli.bench.elgamal import Compact as Scheme
        from pcmm_torch.cli.bench.workloads import measure
    else:
        from pcmm_torch._bench.elgamal import ElGamal as Scheme
        from pcmm_torch._bench.workloads import measure
    cost = measure(Scheme, (rows, inner, columns), budget=4)
    return {"seconds": cost.total_seconds, "bytes": cost.up_bytes + cost.down_bytes}


def sixth_of_distilgpt2() -> dict[str, float]:
    """One of its six blocks and a sixth of its vocabulary, on 64 tokens, set-up included."""
    model = pretrained.distilgpt2().model
    del model.transformer.h[1:]
    head = nn.Linear(model.lm_head.in_features, model.lm_head.out_features // 6, bias=False)
    head.weight.data = model.lm_head.weight[: head.out_features].clone()
    model.lm_head = head
    private = pcmm.convert(model, weight_bits=12, activation_bits=14)
    tokens = torch.from_numpy(np.random.default_rng(0).integers(50257, size=(1, 64)))
    return {"seconds": seconds_of(lambda: private(tokens, use_cache=False))}


def after_set_up(name: str) -> dict[str, float]:
    task = pretrained.TASKS[name]()
    if not HAS_COMPACT:
        private = pcmm.convert(task.model)
        return {"seconds": seconds_of(lambda: task.run(private))}
    from pcmm_torch._torch.surgery import client_layers

    private = pcmm.convert(task.model, compact=True)
    ran = {layer.name for layer in pcmm.summary(private, **task.inputs).layers}
    layers = [layer for layer in client_layers(private) if layer.name in ran]
    set_up = seconds_of(lambda: [x.link.compact.product_for(x.link, x.served) for x in layers])
    return {"seconds": seconds_of(lambda: task.run(private)), "set_up_seconds": set_up}


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    if len(sys.argv) > 2:
        print(json.dumps(workload(*map(int, sys.argv[1:]))))
    else:
        name = sys.argv[1]
        print(json.dumps(sixth_of_distilgpt2() if name == "distilgpt2" else after_set_up(name)))
