"""A fuzz target for the bodies of HTTP requests, sent to a real server on loopback."""

import http.client
import json

import numpy as np
import torch

import pcmm_torch as pcmm
from tests.server.parties import in_thread

from .bundles import export
from .compact import compact_message, points_of
from .mutation import mutate_container
from .target import Target


class Requests(Target):
    """Each layer gives a 4xx with a reason, or what it would give in this process."""

    mutate = staticmethod(mutate_container)

    def __init__(self, folder):
        super().__init__(folder)
        bundle, self.key = export(folder), pcmm.SecretKey.generate()
        self.evaluator = pcmm.Evaluator(bundle)
        self.seeds = [
            self.key.public_key.encrypt(torch.randint(-7, 8, shape), max_abs=7).to_bytes()
            for shape in [(4,), (3, 4), (2, 2, 2), (1, 2, 3, 4)]
        ]
        self.seeds += [compact_message(np.full(shape, 3)) for shape in [(3, 4), (2, 2, 2)]]
        server = self.enter_context(in_thread(bundle, upload_timeout=3600))
        self.connection = http.client.HTTPConnection("127.0.0.1", server.port)
        self.callback(self.connection.close)

    def check(self, data):
        answered = False
        for index, name in enumerate(("0", "1", "4")):
            self.connection.request("POST", f"/v1/layers/{index}", data)
            response = self.connection.getresponse()
            body = response.read()
            if response.status == 200 and b"pcmm.compact" in body:
                here = self.evaluator(name, pcmm.CompactTensor.from_bytes(data))
                assert points_of(body) == points_of(here.to_bytes())
                answered = True
            elif response.status == 200:
                here = self.evaluator(name, pcmm.EncryptedTensor.from_bytes(data))
                there = pcmm.EncryptedTensor.from_bytes(body)
                assert (there.shape, there.public_key) == (here.shape, here.public_key)
                assert torch.equal(self.key.decrypt(here), self.key.decrypt(there))
                answered = True
            else:
                assert response.status in (400, 413, 422), body
                assert json.loads(body)["detail"].isprintable()
        if not answered:
            raise pcmm.ServerError("every layer refused the request")
