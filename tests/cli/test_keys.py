"""`pcmm keygen`, and key, password and token files as the commands read them."""

import getpass
import stat
import sys
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.serialization import load_pem_private_key, load_pem_public_key

import pcmm_torch as pcmm
from pcmm_torch._io.container import write_container
from pcmm_torch.cli._secrets import read_token

ENCRYPT = "encrypt x.csv --max-abs 9 -o x.enc --key"


@pytest.fixture(autouse=True)
def samples(sh):
    Path("x.csv").write_text("1,2\n")


@pytest.mark.parametrize("name", ["k.pem", "k", "k.PEM"])
def test_keygen_writes_a_pair_that_openssl_reads(sh, name):
    facts = sh.json(f"keygen -o {name}")
    secret = load_pem_private_key(Path(name).read_bytes(), None)
    assert secret.public_key() == load_pem_public_key(Path("k.pub.pem").read_bytes())
    assert stat.S_IMODE(Path(name).stat().st_mode) == 0o600
    assert facts["fingerprint"] == pcmm.PublicKey.load(facts["public_key"]).fingerprint


@pytest.mark.parametrize("existing", ["k.pem", "k.pub.pem"])
def test_neither_half_is_overwritten_without_force(sh, existing):
    Path(existing).write_text("old")
    assert "--force" in sh.fails("keygen -o k.pem")
    sh("keygen -o k.pem --force")
    assert pcmm.SecretKey.load("k.pem").public_key == pcmm.PublicKey.load("k.pub.pem")


def test_a_secret_key_that_cannot_be_written_leaves_the_public_one_as_it_was(sh):
    Path("k.pem").symlink_to("missing/k.pem")
    assert "No such file" in sh.fails("keygen -o k.pem --force")
    Path("k.pub.pem").write_text("old")
    assert "No such file" in sh.fails("keygen -o k.pem --force")


@pytest.mark.parametrize("target", ["k.pem", "k.pub.pem", "link"])
def test_no_other_command_overwrites_a_key(sh, target):
    sh("keygen -o k.pem")
    sh(f"{ENCRYPT} k.pub.pem")
    Path("link").symlink_to("k.pem")
    for line in (f"{ENCRYPT} k.pub.pem", "apply x.csv x.enc", "decrypt x.enc --key k.pem"):
        assert "is a key" in sh.fails(f"{line} -o {target}")


def test_the_wrong_key_is_named(sh):
    ours, other = (sh.json(f"keygen -o {name}.pem")["fingerprint"] for name in "ko")
    sh(f"{ENCRYPT} k.pub.pem")
    assert "'k.pub.pem'" in sh.fails(f"{ENCRYPT} k.pem")
    assert "is not a key" in sh.fails(f"{ENCRYPT} x.csv")
    assert "cannot decrypt" in sh.fails("decrypt x.enc --key k.pub.pem")
    message = sh.fails("decrypt x.enc --key o.pem")
    assert ours in message
    assert other in message


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: f"Our key, André:\n\n  {text}".replace("\n", " \n  ").encode("cp1252"),
    ],
)
def test_keys_survive_editors_and_mail(sh, resave):
    sh("keygen -o k.pem")
    for path in map(Path, ["k.pem", "k.pub.pem"]):
        path.write_bytes(resave(path.read_text()))
    sh(f"{ENCRYPT} k.pub.pem")
    assert sh("decrypt x.enc --key k.pem") == "1,2\n"


def test_a_keys_content_in_place_of_its_path_is_not_quoted(sh):
    sh("keygen -o k.pem")
    content = Path("k.pem").read_text()
    message = sh.fails(f"decrypt x.enc '--key={content}'")
    assert not any(line in message for line in content.splitlines()[1:-1])


def test_a_key_of_another_scheme_is_refused_by_name_and_never_overwritten(sh):
    write_container("other", "pcmm.tfhe.secret", 1, {}, {})
    assert "tfhe" in sh.fails("decrypt x.enc --key other")
    assert "is a key" in sh.fails("apply x.csv x.enc -o other")


def test_a_password_comes_from_a_file_or_the_terminal(sh, monkeypatch):
    Path("pw").write_bytes(" sésame\r\n".encode("utf-16"))
    fingerprint = sh.json("keygen -o k.pem --password-file pw")["fingerprint"]
    assert load_pem_private_key(Path("k.pem").read_bytes(), " sésame".encode())
    sh(f"{ENCRYPT} k.pub.pem")
    assert sh("decrypt x.enc --key k.pem --password-file pw") == "1,2\n"
    assert "--password-file" in sh.fails("decrypt x.enc --key k.pem")
    assert "does not open" in sh.fails("decrypt x.enc --key k.pem --password-file x.csv")
    assert sh.json("inspect k.pem")["fingerprint"] is None
    assert sh.json("inspect k.pem --password-file pw")["fingerprint"] == fingerprint
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr(getpass, "getpass", lambda prompt: " sésame")
    assert sh("decrypt x.enc --key k.pem") == "1,2\n"


@pytest.mark.parametrize(
    "data", [b"abc", b"\xef\xbb\xbfabc\r\n", b"\n abc \n  \n", "abc\r\n".encode("utf-16")]
)
def test_a_token_file_comes_before_the_environment(data, monkeypatch):
    monkeypatch.setenv("PCMM_TOKEN", "other")
    Path("token").write_bytes(data)
    assert (read_token(Path("token")), read_token(None)) == ("abc", "other")


@pytest.mark.parametrize("data", [b"", b"hush\nhush", b"hush hush", b"hush\xff", b"hush" * 2000])
def test_a_bad_token_is_refused_and_not_quoted(data):
    Path("token").write_bytes(data)
    with pytest.raises(ValueError, match="token") as caught:
        read_token(Path("token"))
    assert "hush" not in str(caught.value)
