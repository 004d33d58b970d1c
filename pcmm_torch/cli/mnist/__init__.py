"""The digit classifiers and the sample of MNIST that the demo uses.

`data` is a link to the repository's `models` folder, so that a wheel carries the same files.
"""

from pathlib import Path

DATA = Path(__file__).parent / "data"
