"""No save loses a secret key, and none shows a file to more people than before."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import pcmm_torch as pcmm

KEY = pcmm.SecretKey.generate()
SAVED = {
    "public key": KEY.public_key,
    "ciphertext": KEY.public_key.encrypt([1], max_abs=1),
    "plan": pcmm.Plan.compile([[1]]),
}


def mode(path):
    return path.stat().st_mode & 0o777


@pytest.mark.parametrize("thing", SAVED)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_nothing_is_saved_over_a_secret_key_even_through_a_link(tmp_path, thing, encoding):
    (path := tmp_path / "key").write_bytes(data := KEY.to_bytes().decode().encode(encoding))
    (link := tmp_path / "link").symlink_to(path)
    for name in (path, link):
        with pytest.raises(FileExistsError, match="holds a secret key"):
            SAVED[thing].save(name)
    assert path.read_bytes() == data
    assert sorted(tmp_path.iterdir()) == [path, link]


def test_a_secret_key_replaces_only_an_empty_file_unless_it_is_asked_to(tmp_path):
    (path := tmp_path / "key").touch(0o644)
    KEY.save(path)
    assert mode(path) == 0o600
    other = pcmm.SecretKey.generate()
    with pytest.raises(FileExistsError, match="overwrite=True"):
        other.save(path)
    with pytest.raises(TypeError, match="True or False"):
        other.save(path, overwrite="no")
    assert pcmm.SecretKey.load(path).public_key == KEY.public_key
    other.save(path, overwrite=True)
    assert pcmm.SecretKey.load(path).public_key == other.public_key
    assert list(tmp_path.iterdir()) == [path]


def test_of_keys_that_are_saved_to_one_new_path_at_once_only_one_is_said_to_be_saved(tmp_path):
    keys, start = [pcmm.SecretKey.generate() for _ in range(8)], threading.Barrier(8)

    def saved(key):
        start.wait()
        try:
            key.save(tmp_path / "key")
        except FileExistsError:
            return None
        return key.public_key

    with ThreadPoolExecutor(8) as pool:
        winners = list(filter(None, pool.map(saved, keys)))
    assert winners == [pcmm.SecretKey.load(tmp_path / "key").public_key]


@pytest.mark.parametrize("thing", SAVED)
@pytest.mark.parametrize("before", [0o600, 0o400])
def test_replacing_a_file_never_widens_its_mode(tmp_path, thing, before):
    (path := tmp_path / "file").touch(before)
    SAVED[thing].save(path)
    assert mode(path) == before
    assert path.stat().st_size


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to any group")
def test_what_one_group_could_read_does_not_pass_to_another(tmp_path):
    (path := tmp_path / "file").touch(0o640)
    os.chown(path, -1, os.getegid() + 1)
    SAVED["plan"].save(path)
    assert mode(path) == 0o600
