"""Run an ONNX model encrypted: a scikit-learn classifier of digits, split between two parties."""

import tempfile
from pathlib import Path

import numpy as np
from skl2onnx import to_onnx
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

import pcmm_torch as pcmm

images, digits = load_digits(return_X_y=True)
images = images.astype(np.float32) / 16
classifier = LogisticRegression(max_iter=500).fit(images[100:], digits[100:])

with tempfile.TemporaryDirectory() as folder:
    # The weight owner cuts the ONNX file into a bundle, and keeps its server half.
    model, bundle = Path(folder, "digits.onnx"), Path(folder, "digits.pcmm")
    model.write_bytes(to_onnx(classifier, images[:1]).SerializeToString())
    print(pcmm.export(model, bundle), end="\n\n")
    evaluator = pcmm.Evaluator(bundle)
    (bundle / "server.safetensors").unlink()

    def ask_server(name: str, request: pcmm.EncryptedTensor) -> pcmm.EncryptedTensor:
        """Any transport will do, as only a layer's name and these bytes cross it."""
        reply = evaluator(name, pcmm.EncryptedTensor.from_bytes(request.to_bytes()))
        return pcmm.EncryptedTensor.from_bytes(reply.to_bytes())

    # The data owner has the rest of the bundle, and a fresh key.
    private = pcmm.load(bundle, evaluator=ask_server)

labels, probabilities = private(images[:100])
print(f"first digits: {labels[:10].tolist()}")
print(f"same as scikit-learn: {(labels.numpy() == classifier.predict(images[:100])).sum()} of 100")
