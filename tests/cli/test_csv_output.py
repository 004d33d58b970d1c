"""CSV and .npz as they are written."""

import csv
import io

import numpy as np
import pytest

from pcmm_torch.cli._results import csv_lines, npz_bytes


def test_numbers_are_written_in_full_and_with_no_noise():
    blocks = [np.array([[2**62 + 1]]), np.array([[21501 * 0.001]]), np.float32([[0.1, -1e-9]])]
    assert list(csv_lines(blocks)) == ["4611686018427387905,21.501,0.1,-1e-09\n"]


@pytest.mark.parametrize(
    ("text", "cell"),
    [
        ('a "b", c', 'a "b", c'),
        ("=SUM(A1)", "'=SUM(A1)"),
        (" @x", "' @x"),
        ("007", "'007"),
        ("MARCH1", "'MARCH1"),
        ("a;=1", "a;'=1"),
        ("a\n\x1b[2J", "a\\n\\x1b[2J"),
    ],
)
def test_text_stays_text_in_a_spreadsheet_and_a_terminal(text, cell):
    assert list(csv.reader(csv_lines([np.array([[text]])], [text]))) == [[cell], [cell]]


def test_no_name_makes_a_path_in_an_archive_or_replaces_another():
    arrays = {"../a/b": np.array(1), "../a_b": np.array(2), "ok": np.array(3)}
    with np.load(io.BytesIO(npz_bytes(arrays))) as archive:
        assert {k: int(v) for k, v in archive.items()} == {"_._a_b": 1, "_._a_b_": 2, "ok": 3}
