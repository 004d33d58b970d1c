"""`pcmm encrypt`, `apply` and `decrypt`, against numpy's product of the plain numbers."""

import gzip
import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st

import pcmm_torch as pcmm
from pcmm_torch._io import terminal as _progress

X = np.array([[3, -1, 4], [100, 0, -100]])
W = np.array([[1, 2, 3], [0, -5, 1], [0, 0, 0], [70000, 0, -9]])
SENSORS = "temp,humidity,pressure\n21.5,40,1013.2\n-3.25,85,998.5\n"
READINGS = np.array([[21.5, 40, 1013.2], [-3.25, 85, 998.5]])


@pytest.fixture(autouse=True)
def key(sh):
    sh("keygen -o k.pem")
    return pcmm.SecretKey.load("k.pem")


def put(name, content):
    if isinstance(content, str):
        Path(name).write_text(content)
    else:
        np.save(name, content)
    return name


def encrypt(sh, content, max_abs, more="", to="x.enc"):
    name = put("x.csv" if isinstance(content, str) else "x.npy", content)
    return sh.json(f"encrypt {name} --key k.pub.pem --max-abs {max_abs} -o {to} {more}")


def decrypted(sh, name="y.enc"):
    sh(f"decrypt {name} --key k.pem -o out.npy")
    return np.load("out.npy")


def applied(sh, weights, more="x.enc"):
    name = put("w.csv" if isinstance(weights, str) else "w.npy", weights)
    facts = sh.json(f"apply {name} {more} -o y.enc")
    return decrypted(sh), facts


def write_gzipped(path):
    scipy.io.mmwrite(stream := io.BytesIO(), scipy.sparse.coo_array(W))
    Path(path).write_bytes(gzip.compress(stream.getvalue()))


WRITERS = {
    "w.npy": lambda path: np.save(path, W),
    "floats.npy": lambda path: np.save(path, W.astype("f4")),
    "w.npz": lambda path: np.savez(path, W),
    "w.csv": lambda path: np.savetxt(path, W, "%d", ";"),
    "w.txt": lambda path: np.savetxt(path, W),
    "dense.mtx": lambda path: scipy.io.mmwrite(path, W),
    "w.mtx.gz": write_gzipped,
    "w.plan": lambda path: pcmm.Plan.compile(W).save(path),
    "sparse.plan": lambda path: pcmm.Plan.compile(torch.tensor(W).to_sparse()).save(path),
}


@pytest.mark.parametrize("weights", WRITERS)
def test_integers_are_exact_with_weights_in_any_format(sh, weights):
    WRITERS[weights](weights)
    encrypt(sh, "3,-1,4\n100,0,-100\n", 100)
    assert "exact" in sh(f"apply {weights} x.enc -o y.enc")
    assert sh("decrypt y.enc --key k.pem") == "13,9,0,209964\n-200,-100,0,7000900\n"


def test_a_saved_plan_keeps_its_method_unless_another_is_asked_for(sh):
    (plan := pcmm.Plan.compile(W, method="schoolbook")).save("w.plan")
    encrypt(sh, X / 4, 100)
    assert sh.json("apply w.plan x.enc -o y.enc")["additions"] == plan.additions
    assert sh.json("apply w.plan x.enc -o y.enc --method cussen")["method"] == "cussen"
    np.testing.assert_allclose(decrypted(sh), X / 4 @ W.T, rtol=1e-14)


def test_decimals_in_different_units_are_exact(sh):
    assert encrypt(sh, SENSORS, "60,100,1100")["steps"] == [0.001, 0.01, 0.1]
    assert "as the header" in sh.notes
    assert sh("decrypt x.enc --key k.pem") == SENSORS.partition("\n")[2]
    assert applied(sh, "0,5;-0,02;0,001\n1;1;1\n")[1]["exact"]
    assert sh("decrypt y.enc --key k.pem") == "10.9632,1074.7\n-2.3265,1080.25\n"


def test_a_saved_plan_takes_columns_in_different_units(sh):
    pcmm.Plan.compile(W[:3]).save("w.plan")
    encrypt(sh, SENSORS, "60,100,1100")
    sh("apply w.plan x.enc -o y.enc")
    np.testing.assert_allclose(decrypted(sh), READINGS @ W[:3].T, rtol=1e-14)


@given(
    exponents=st.lists(st.integers(-9, 9), min_size=1, max_size=5),
    whole=st.booleans(),
    seed=st.integers(0, 99),
)
def test_every_column_counts_whatever_its_unit(sh, exponents, whole, seed):
    random = np.random.default_rng(seed)
    ranges = 3 * 10.0 ** (np.abs(exponents) // 2 if whole else np.minimum(exponents, 5))
    x = random.uniform(-1, 1, (3, len(ranges))) * ranges
    x = x.astype(int) if whole else x
    w = random.normal(size=(2, len(ranges))) / ranges
    encrypt(sh, x, ",".join(map(str, ranges)))
    y, facts = applied(sh, w)
    reach = np.abs(w) @ ranges
    assert (np.abs(y - decrypted(sh, "x.enc") @ w.T) <= (facts["error"] + 1e-12) * reach).all()
    assert (np.abs(y - x @ w.T) <= 1e-3 * reach).all()


def test_a_small_weight_on_a_large_integer_column_is_not_rounded_away(sh):
    encrypt(sh, "900000,1\n", "1000000,2")
    y, _ = applied(sh, np.array([[np.pi * 1e-6, np.e]]))
    np.testing.assert_allclose(y, [[0.9 * np.pi + np.e]], rtol=1e-3)


def test_bits_are_lowered_to_what_can_be_decrypted_or_as_asked(sh, monkeypatch):
    encrypt(sh, X / 100, 1)
    w = np.random.default_rng(0).normal(size=(2, 3))
    assert applied(sh, w)[1]["bits"] == 12
    y, facts = applied(sh, w, "x.enc --bits 4")
    units = np.abs(w).max(1, keepdims=True) / 7
    np.testing.assert_allclose(y, X / 100 @ (np.rint(w / units) * units).T)
    assert (facts["bits"], facts["exact"]) == (4, False)
    monkeypatch.setenv("PCMM_MAX_GIANT_STEPS", "12")
    y, facts = applied(sh, w)
    assert 8 <= facts["bits"] < 12
    np.testing.assert_allclose(y, X / 100 @ w.T, atol=0.01)


def test_long_decimals_are_rounded_where_exact_ones_would_be_slow_to_decrypt(sh, monkeypatch):
    encrypt(sh, "0.5,0.25\n", 1)
    weights = "0.123456,0.654321\n0.5,0.1\n"
    assert applied(sh, weights)[1]["exact"]
    monkeypatch.setenv("PCMM_MAX_GIANT_STEPS", "1000")
    y, facts = applied(sh, weights)
    assert facts["bits"] == 12
    assert y.tolist() == [[pytest.approx(0.22530825, rel=1e-3), pytest.approx(0.275, rel=1e-14)]]


def test_decrypting_in_parts_does_not_escape_the_limit_on_work(sh, monkeypatch):
    encrypt(sh, np.zeros(600, int), 2**40)
    monkeypatch.setenv("PCMM_MAX_GIANT_STEPS", str(2**26))
    assert "max_giant_steps" in sh.fails("decrypt x.enc --key k.pem")


def test_more_values_than_one_part_keep_their_order_and_show_progress(sh, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(_progress, "DELAY_SECONDS", 0)
    x = np.arange(66000).reshape(-1, 3) % 1001
    encrypt(sh, x, 1000)
    assert "Encrypting" in sh.notes
    assert (decrypted(sh, "x.enc") == x).all()
    assert "Decrypting" in sh.notes


@pytest.mark.parametrize("x", [X[0], X, X.reshape(2, 1, 3)], ids=["vector", "matrix", "stack"])
def test_the_last_axis_is_the_columns(sh, x):
    encrypt(sh, x, 100)
    assert applied(sh, W)[0].tolist() == (x @ W.T).tolist()
    assert sh("decrypt y.enc --key k.pem").startswith("13,9,0,209964\n")


def test_results_can_be_applied_to_again(sh):
    encrypt(sh, SENSORS, "60,100,1100")
    applied(sh, "0.5,0,0\n0,0.3,0.01\n")
    sh(f"apply {put('v.csv', '1,-1')} y.enc -o z.enc")
    np.testing.assert_allclose(decrypted(sh, "z.enc")[:, 0], READINGS @ [0.5, -0.3, -0.01])


def test_files_pass_between_python_and_the_commands(sh, key):
    ranges = torch.tensor([37.0, 91.0, 1103.0])
    x = key.public_key.encrypt(torch.tensor(READINGS), max_abs=ranges, bits=16)
    x.save("x.enc")
    applied(sh, w := np.array([[1 / 3, -0.02, 0.007]]))
    y = key.decrypt(pcmm.EncryptedTensor.load("y.enc"))
    np.testing.assert_allclose(y, READINGS @ w.T, atol=0.02)
    encrypt(sh, SENSORS, "60,100,1100")
    np.testing.assert_allclose(key.decrypt(pcmm.EncryptedTensor.load("x.enc")), READINGS)


def test_a_ciphertext_shows_nothing_of_the_data_and_a_result_is_fresh(sh):
    def header(name):
        data = Path(name).read_bytes()
        fields = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        del fields["__metadata__"]["checksum"]
        return fields, sh.json(f"inspect {name}")

    encrypt(sh, SENSORS, "60,100,1100")
    encrypt(sh, "temp,humidity,pressure\n0,0,0\n0,0,0\n", "60,100,1100", to="zero.enc")
    assert header("x.enc") == header("zero.enc")
    for max_abs in (200, 200.0, 50000, 10**12, 10**15):
        encrypt(sh, "rain\n0\n", max_abs, to="dry.enc")
        encrypt(sh, "rain\n0.4\n", max_abs, to="wet.enc")
        assert header("dry.enc") == header("wet.enc")
    assert b"humidity" not in Path("x.enc").read_bytes()
    for name in "ab":
        sh(f"apply {put('w.csv', '1,0,0')} x.enc -o {name}.enc")
    assert Path("a.enc").read_bytes() != Path("b.enc").read_bytes()


@pytest.mark.parametrize(
    ("option", "combine"),
    [("", np.vstack), ("--sum files", sum), ("--sum rows", lambda xs: sum(xs).sum(0)[None])],
)
def test_files_in_different_steps_are_joined_or_summed(sh, option, combine):
    encrypt(sh, SENSORS, "60,100,1100")
    encrypt(sh, X, 100, to="whole.enc")
    y, _ = applied(sh, W[:2], f"x.enc whole.enc {option}")
    np.testing.assert_allclose(y, combine([READINGS, X]) @ W[:2].T, rtol=1e-14)


def test_sums_of_files_in_steps_of_1_stay_integers(sh):
    for name in ("x.enc", "again.enc"):
        encrypt(sh, X, "100,1,100", "--step 1", to=name)
    y, _ = applied(sh, W, "x.enc again.enc --sum rows")
    assert (y.dtype, y.tolist()) == (np.int64, [(2 * W @ X.sum(0)).tolist()])


def test_columns_are_matched_by_name_where_both_sides_have_names(sh):
    encrypt(sh, "a,b,c\n1,20,300\n", "1,20,300")
    encrypt(sh, "b,c,a\n20,300,1\n", "20,300,1", to="turned.enc")
    assert applied(sh, "C,a,b\n1,2,3\n")[0].tolist() == [[362]]
    assert applied(sh, "p,q,r\n1,2,3\n")[0].tolist() == [[941]]
    y, facts = applied(sh, "1,2,3\n", "x.enc turned.enc")
    assert y.tolist() == [[941], [941]]
    assert "order" in facts["notes"][0]
    put("w.csv", "c,b,z\n1,2,3\n")
    assert "do not pair up" in sh.fails("apply w.csv x.enc -o y.enc")


def test_a_value_out_of_range_is_placed_or_clamped(sh):
    put("x.csv", SENSORS)
    message = sh.fails("encrypt x.csv --key k.pub.pem --max-abs 60,80,1100 -o x.enc")
    assert "line 3, column 2 of 'x.csv' is past its --max-abs of 80" in message
    assert "85" not in message
    assert encrypt(sh, SENSORS, "3,80,1100", "--clip")["clipped"] == 3
    assert decrypted(sh, "x.enc")[:, :2].tolist() == [[3, 40], [-3, 80]]


@pytest.mark.parametrize("max_abs", [7, 700, 70_000, 10**9 + 7, 2**40])
def test_whole_numbers_stay_whole_wherever_the_key_has_the_range(sh, max_abs):
    x = [[max_abs, 1 - max_abs, 7, 3]]
    assert not encrypt(sh, np.array(x), max_abs)["notes"]
    assert decrypted(sh, "x.enc").tolist() == x


def test_a_default_step_that_drops_digits_before_the_point_or_all_after_it_is_noted(sh):
    assert encrypt(sh, "1.25,1.25\n", "9,50000")["notes"] == [
        "rounded 1 value to a step of 1 or more; --step sets another"
    ]
    assert encrypt(sh, "1,1000000\n", 10**13)["steps"] == [10**6, 10**6]
    assert "rounded 1 value" in sh.notes


@pytest.mark.parametrize("option", ["files", "rows"])
def test_a_sum_takes_no_file_twice_and_no_columns_of_other_names(sh, option):
    encrypt(sh, "temp,humidity\n21.5,40\n", 999, to="a.enc")
    encrypt(sh, "temp,noise\n412.5,55\n", 999, to="b.enc")
    pcmm.EncryptedTensor.load("a.enc").save("copy.enc")
    for weights in ("1,0\n", "p,q\n1,0\n"):
        line = f"apply {put('w.csv', weights)} --sum {option} -o y.enc"
        assert "other names" in sh.fails(f"{line} a.enc b.enc")
        assert "counted twice" in sh.fails(f"{line} a.enc a.enc")
        assert "counted twice" in sh.fails(f"{line} a.enc copy.enc")
    assert "other names" in sh.json("apply w.csv a.enc b.enc -o y.enc")["notes"][-1]


def test_files_are_put_in_one_order_though_the_weights_have_other_names(sh):
    encrypt(sh, "a,b\n1,20\n", 20)
    encrypt(sh, "b,a\n20,1\n", 20, to="turned.enc")
    assert applied(sh, "p,q\n1,0\n", "x.enc turned.enc --sum files")[0].tolist() == [[2]]


def test_a_step_can_be_chosen(sh):
    encrypt(sh, "123456.78,1234\n", "1e6", "--step 0.01,100")
    assert sh("decrypt x.enc --key k.pem") == "123456.78,1200\n"


def test_results_go_to_the_format_that_is_named(sh):
    encrypt(sh, X, 100)
    for name in ("o.csv", "o.npz", "o.json"):
        assert sh.json(f"decrypt x.enc --key k.pem -o {name}")["shape"] == [2, 3]
    assert Path("o.csv").read_text() == sh("decrypt x.enc --key k.pem -o -")
    with np.load("o.npz") as archive:
        assert archive["values"].tolist() == X.tolist()
    assert json.loads(Path("o.json").read_text())["values"] == X.tolist()
    assert sh.json("decrypt x.enc --key k.pem")["values"] == X.tolist()


def test_paillier_takes_integers_past_64_bits(sh):
    sh("keygen -o k.pem --scheme paillier --force")
    encrypt(sh, f"{10**30 + 1},-7\n", f"{10**30 + 1},7")
    sh(f"apply {put('w.csv', '1000,3')} x.enc -o y.enc")
    assert sh("decrypt y.enc --key k.pem") == f"{10**33 + 979}\n"
    assert "Write CSV" in sh.fails("decrypt y.enc --key k.pem -o y.npy")
    assert sh.json("inspect k.pem")["scheme"] == "paillier"
    line = f"encrypt {put('x.csv', '1,0.5')} --key k.pub.pem --max-abs 1e20,7 -o x.enc"
    assert "Give --step" in sh.fails(line)


MTX = "%%MatrixMarket matrix coordinate real general\n1 3 1\n1 2 nan\n"
ENCRYPT = "encrypt bad --key k.pub.pem -o y.enc --max-abs"


@pytest.mark.parametrize(
    ("content", "line", "words"),
    [
        ("1,2\n3,\n", f"{ENCRYPT} 9", "line 2, column 2 of 'bad' is empty"),
        ("1,2,3", f"{ENCRYPT} 9,9", r"2 values, .* shape \(1, 3\)"),
        ("1", f"{ENCRYPT} 0", "not above 0"),
        ("1", f"{ENCRYPT} nan", "not a number"),
        ("1", f"{ENCRYPT} 1e13 --step 1", "can be decrypted"),
        (f"{2**64}", f"{ENCRYPT} 9", "past its --max-abs"),
        ("1e308", f"{ENCRYPT} 9", "past its --max-abs"),
        ("1", f"{ENCRYPT} 9 --step 100", "cannot count up to 9"),
        ("1", f"{ENCRYPT} 9 -o bad", "also an input"),
        ("1", f"{ENCRYPT} 9 -o .", "is a folder"),
        ("1", f"{ENCRYPT} 9 -o no/y.enc", "no such folder"),
        ("1,2\n3,4\n5,6", "apply bad x.enc -o y.enc", r"\(3, 2\), .* \(2, 3\).* transposed"),
        ("1,nan,3", "apply bad x.enc -o y.enc", "line 1, column 2"),
        (MTX, "apply bad x.enc -o y.enc", "row 1, column 2 of 'bad' is not a finite"),
        (f"1,2,{2**31 + 1}", "apply bad x.enc -o y.enc", r"exact only up to 2\*\*31"),
        (f"1,2,{10**400}", "apply bad x.enc -o y.enc", "column 3 of 'bad'"),
        (f"1,2,{2**31}", "apply bad x.enc -o y.enc", "can be decrypted. Give --bits"),
        ("1e308,1e308,1e308", "apply bad x.enc -o y.enc --bits 8", "pass float64"),
        ("1,2,3", "apply x.enc bad -o y.enc", "weights first"),
        ("1,2,3", "apply bad bad -o y.enc", "not a ciphertext"),
        ("1,2,3", "apply bad missing -o y.enc", "missing: No such file"),
        ("1,2,3", "decrypt bad --key k.pem -o y.csv", "not a ciphertext"),
    ],
    ids=range(22),
)
def test_bad_input_is_one_line_and_changes_nothing(sh, content, line, words):
    encrypt(sh, X, 1000)
    put("bad", content)
    Path("y.enc").write_bytes(Path("x.enc").read_bytes())  # an older result
    assert re.search(words, sh.fails(line))


def test_files_that_do_not_belong_together_are_refused(sh):
    put("w.npy", W)
    encrypt(sh, X, 100, "--step 0.3")
    encrypt(sh, X[:1], 100, "--step 0.2", to="b.enc")
    assert "same --step" in sh.fails("apply w.npy x.enc b.enc -o y.enc")
    assert "(1, 3)" in sh.fails("apply w.npy x.enc b.enc --sum files -o y.enc")
    sh("keygen -o k.pem --force")
    encrypt(sh, X, 100, to="b.enc")
    assert "one public key" in sh.fails("apply w.npy x.enc b.enc -o y.enc")


def test_a_damaged_ciphertext_is_refused(sh):
    encrypt(sh, X, 100)
    data = Path("x.enc").read_bytes()
    for damaged, words in [(data[:-9], "cut short"), (data[:-9] + bytes(9), "checksum")]:
        Path("x.enc").write_bytes(damaged)
        assert words in sh.fails("decrypt x.enc --key k.pem")


def test_the_sensors_example_gives_the_owner_the_exact_scores():
    script = Path(__file__).parents[2] / "examples" / "sensors.sh"
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["sh", script], env=os.environ | {"PATH": path}, capture_output=True, text=True, check=True
    )
    totals = np.array([[41, 960.6, 9], [43.375, 988, 3], [34.75, 3945.8, 23]])
    scores = np.loadtxt(done.stdout.splitlines()[-3:], delimiter=",")
    np.testing.assert_allclose(scores, totals @ [[0.28, 0.1], [0.004, 0], [0, 0.35]], rtol=1e-14)
