"""The cache of client halves and images: what it spares, and that nothing in it is trusted."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import pcmm_torch as pcmm
from pcmm_torch._client.cache import open_cache
from tests.client.servers import BITS, STOPPED, add_g, client, network, simulated, with_points


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "deep" / "cache"


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def one_run(bundle, **options):
    """The kinds of request that a new client makes for one sample, whose result is right."""
    private, server = client(bundle, **options)
    x = torch.randn(1, 2, 5)
    assert torch.equal(private(x), simulated(bundle, x))
    return server.kinds()


def test_a_second_client_asks_for_no_image(small_bundle, folder):
    assert [one_run(small_bundle, cache=folder) for _ in range(2)] == ["iCiC", "CC"]
    assert one_run(small_bundle, cache=False) == "iCiC"


def test_a_second_load_fetches_no_client_half(small_bundle, folder):
    parties = pytest.importorskip("tests.server.parties")
    from tests.server.relay import relay_to

    x, paths = torch.randn(1, 2, 5), []
    with parties.in_thread(small_bundle) as server, relay_to(server) as relay:
        for _ in range(2):
            relay.exchanges.clear()
            private = pcmm.load(relay.url, model=network(), cache=folder)
            assert torch.equal(private(x), simulated(small_bundle, x))
            paths.append([exchange.path.split("/")[2] for exchange in relay.exchanges])
    assert "client" in paths[0]
    assert paths[1] == ["manifest", "limits", "layers", "layers"]
    half = (small_bundle / "client.safetensors").read_bytes()
    assert sorted(path.read_bytes() == half for path in files(folder)) == [False, False, True]


def test_it_is_private_and_holds_only_what_the_manifest_names(small_bundle, folder):
    one_run(small_bundle, cache=folder, compact=True)
    manifest = (small_bundle / "manifest.json").read_text()
    assert len(files(folder)) == 2
    for path in files(folder):
        assert hashlib.sha256(path.read_bytes()).hexdigest() in manifest
        modes = [each.stat().st_mode & 0o777 for each in (path, path.parent, folder)]
        assert modes == [0o600, 0o700, 0o700]


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b"", lambda b: b[33:] + b[:33]])
def test_a_damaged_file_is_fetched_again_and_mended(small_bundle, folder, damage):
    one_run(small_bundle, cache=folder)
    for path in files(folder):
        path.write_bytes(damage(path.read_bytes()))
    assert [one_run(small_bundle, cache=folder) for _ in range(2)] == ["iCiC", "CC"]


def test_an_image_that_is_wrong_or_has_no_hash_is_never_stored(small_bundle, folder, tmp_path):
    private, server = client(small_bundle, cache=folder)
    server.cheat = lambda name, request, reply: with_points(reply, add_g)
    with pytest.raises(pcmm.ServerError, match=STOPPED):
        private(torch.randn(1, 2, 5))
    pcmm.export(pcmm.convert(network(), **BITS), tmp_path / "bare.pcmm", commit=False)
    one_run(tmp_path / "bare.pcmm", cache=folder, verify=False)
    assert not folder.exists()


def test_a_cached_image_still_exposes_other_weights(small_bundle, folder):
    one_run(small_bundle, cache=folder)
    private, server = client(small_bundle, cache=folder)
    server.change_a_weight("3")
    with pytest.raises(pcmm.ServerError, match=STOPPED):
        private(torch.randn(1, 2, 5))


def test_a_folder_that_cannot_be_written_only_makes_it_slower(small_bundle, tmp_path):
    (tmp_path / "file").touch()
    runs = [one_run(small_bundle, cache=tmp_path / "file" / "cache") for _ in range(2)]
    assert runs == ["iCiC", "iCiC"]


def test_the_usual_folder_is_the_users_unless_the_variable_names_another(
    small_bundle, tmp_path, monkeypatch
):
    monkeypatch.setenv("PCMM_CACHE", str(tmp_path / "named"))
    one_run(small_bundle, cache=True)
    monkeypatch.delenv("PCMM_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    one_run(small_bundle, cache=True)
    assert len(files(tmp_path / "named")) == len(files(tmp_path / "home")) == 2


@pytest.mark.parametrize("cache", [None, 1, "", b"folder"])
def test_any_other_option_is_refused(small_bundle, cache):
    with pytest.raises(TypeError, match="cache must be"):
        client(small_bundle, cache=cache)


def entry(index, size=100_000):
    data = bytes([index]) * size
    return "client", hashlib.sha256(data).hexdigest(), data


def has(cache, index):
    kind, name, data = entry(index)
    return cache.get(kind, name, len(data)) == data


def test_past_the_cap_the_least_recently_used_go_and_no_file_of_anothers(folder, monkeypatch):
    monkeypatch.setenv("PCMM_MAX_CACHE_BYTES", "350000")
    cache = open_cache(folder)
    for index in range(3):
        cache.put(*entry(index))
    inside = files(folder)[0].parent
    for foreign in (folder / "notes.txt", inside / "notes.txt"):
        foreign.write_bytes(bytes(400_000))
    left_by_a_kill = inside / f"client.{'0' * 64}.{'0' * 16}"
    left_by_a_kill.write_bytes(bytes(1000))
    for path in files(folder):
        os.utime(path, (1, 1))
    assert has(cache, 0)
    assert has(cache, 2)
    cache.put(*entry(3))
    cache.put(*entry(4, size=400_000))
    assert [has(cache, index) for index in range(4)] == [True, False, True, True]
    assert len(files(folder)) == 3 + 2


def test_parallel_writers_and_readers_get_whole_files_or_none(folder, monkeypatch):
    monkeypatch.setenv("PCMM_MAX_CACHE_BYTES", "350000")

    def use(turn):
        cache, (kind, name, data) = open_cache(folder), entry(turn % 5)
        cache.put(kind, name, data)
        return cache.get(kind, name, len(data)) in (None, data)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(use, range(200)))
    use(0)
    assert 0 < sum(path.stat().st_size for path in files(folder)) <= 350_000
