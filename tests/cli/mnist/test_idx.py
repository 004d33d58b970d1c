"""The idx reader, on MNIST's own files and on the forms and faults that copies of them have."""

import gzip
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pcmm_torch import FormatError
from pcmm_torch.cli.mnist.digits import load_digits

IMAGES = np.random.default_rng(0).integers(0, 256, (3, 28, 28), np.uint8)
LABELS = np.array([7, 0, 9], np.uint8)


def idx(array):
    return struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


def write(folder, images=None, labels=None, name="t10k-{kind}-idx{rank}-ubyte"):
    images, labels = (idx(a) if d is None else d for a, d in ((IMAGES, images), (LABELS, labels)))
    for kind, rank, data in (("images", 3, images), ("labels", 1, labels)):
        path = folder / name.format(kind=kind, rank=rank)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return folder


def assert_read(folder):
    images, labels = load_digits(folder)
    np.testing.assert_array_equal(images, IMAGES)
    np.testing.assert_array_equal(labels, LABELS)


def test_mnist_test_set_has_its_published_labels(test_data):
    images, labels = load_digits(test_data / "mnist")
    assert images.shape == (10000, 28, 28)
    assert labels[:10].tolist() == [7, 2, 1, 0, 4, 1, 4, 9, 5, 9]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "name",
    [
        "t10k-{kind}-idx{rank}-ubyte",
        "t10k-{kind}-idx{rank}-ubyte.gz",
        "t10k-{kind}.idx{rank}-ubyte",
        "T10K-{kind}-IDX{rank}-UBYTE.GZ",
        "train-{kind}-idx{rank}-ubyte",
        "MNIST/raw/t10k-{kind}-idx{rank}-ubyte",
        "t10k-{kind}-idx{rank}-ubyte/t10k-{kind}-idx{rank}-ubyte",
    ],
)
def test_common_names_are_read_whether_gzipped_or_not(tmp_path, name, pack):
    assert_read(write(tmp_path, pack(idx(IMAGES)), pack(idx(LABELS)), name))


def test_the_test_set_is_preferred_and_macos_side_files_are_ignored(tmp_path):
    write(tmp_path, idx(IMAGES[:1]), idx(LABELS[:1]), "train-{kind}-idx{rank}-ubyte")
    write(tmp_path, b"junk", b"junk", "._t10k-{kind}-idx{rank}-ubyte")
    assert_read(write(tmp_path))


def test_two_other_sets_are_not_chosen_between(tmp_path):
    write(tmp_path, name="a-{kind}-idx{rank}-ubyte")
    write(tmp_path, name="b-{kind}-idx{rank}-ubyte")
    with pytest.raises(ValueError, match=r"several sets of digits \(a, b\)"):
        load_digits(tmp_path)


def test_what_is_missing_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="has no MNIST files"):
        load_digits(tmp_path)
    write(tmp_path, name="train-{kind}-idx{rank}-ubyte")
    (write(tmp_path) / "t10k-labels-idx1-ubyte").unlink()
    with pytest.raises(FileNotFoundError, match="lacks t10k-labels-idx1-ubyte"):
        load_digits(tmp_path)
    with pytest.raises(ValueError, match="Give the folder"):
        load_digits(tmp_path / "t10k-images-idx3-ubyte")


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (b"<!DOCTYPE html><title>403</title>", None, "not an idx file of images.*DOCTYPE"),
        (idx(LABELS), idx(IMAGES), "not an idx file of images"),
        (idx(IMAGES) + b"\n", None, "should hold 2,352 bytes of data, but has more"),
        (struct.pack(">4I", 0x803, 2**32 - 1, 28, 28), None, "but has only 0"),
        (idx(IMAGES.reshape(3, 14, 56)), None, "14 × 56 pixels"),
        (None, idx(LABELS[:2]), "3 images.*2 labels"),
        (None, idx(LABELS + 3), "label 12"),
        (idx(IMAGES[:0]), idx(LABELS[:0]), "no images"),
        (gzip.compress(idx(IMAGES))[:-8] + bytes(8), None, "damaged gzip"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_file_is_refused_with_the_cause(tmp_path, images, labels, message):
    with pytest.raises(FormatError, match=message):
        load_digits(write(tmp_path, images, labels))


@given(st.sampled_from([bytes, gzip.compress]), st.data())
def test_a_file_cut_anywhere_is_refused(tmp_path, pack, data):
    whole = pack(idx(IMAGES))
    with pytest.raises(FormatError):
        load_digits(write(tmp_path, whole[: data.draw(st.integers(0, len(whole) - 1))]))
