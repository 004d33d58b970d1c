import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.usefixtures("native")
def test_the_iris_example_matches_its_integer_model():
    command = [sys.executable, ROOT / "examples" / "tfhe_iris.py", "--flowers", "1"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    [(encrypted, plain)] = re.findall(r"encrypted (\[.*\]), plain (\[.*\])", output)
    assert encrypted == plain
    assert float(re.search(r"accuracy (\d+)%", output)[1]) >= 90
