"""From a fitted scikit-learn pipeline to private predictions over HTTP, with both parties here."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import pcmm_torch as pcmm

random = np.random.default_rng(0)
table = pd.DataFrame(
    {
        "age": random.uniform(18, 80, 500).astype(np.float32),
        "monthly bill": random.uniform(10, 90, 500).astype(np.float32),
        "plan": random.choice(["basic", "plus", "family"], 500),
    }
)
risk = table["monthly bill"] - table["age"] + 20 * (table["plan"] == "basic")
outcome = np.where(risk + random.normal(0, 10, 500) > 10, "leave", "stay")
table.loc[::7, "age"] = np.nan
past, new = table[100:], table[:100]

# The model's owner fits a pipeline as usual.
columns = make_column_transformer(
    (make_pipeline(SimpleImputer(), StandardScaler()), ["age", "monthly bill"]),
    (OneHotEncoder(), ["plan"]),
)
pipeline = make_pipeline(columns, LogisticRegression()).fit(past, outcome[100:])

with tempfile.TemporaryDirectory() as folder:
    pcmm.export(to_onnx(pipeline, past[:1]), bundle := Path(folder, "churn.pcmm"))
    command = [sys.executable, "-m", "pcmm_torch", "serve", str(bundle), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]  # "Serving at http://127.0.0.1:PORT"

            # The data's owner needs only the URL. The server is sent ciphertexts alone.
            labels, probabilities = pcmm.Client(url)(new)
        finally:
            server.terminate()

print(new.assign(label=labels, leave=probabilities[:, 0]).head().round(2), end="\n\n")
print(f"same as scikit-learn: {(labels == pipeline.predict(new)).sum()} of {len(new)}")
