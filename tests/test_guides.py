"""Runs the code in README.md and docs/*.md as a reader would, and follows their links.

A page's `python` and `sh` blocks run in order, in a temporary folder that has copies of examples/,
models/ and benchmarks/, and .venv. Python blocks share their names. A shell block stops at its
first failing command, and its `cd` and `export` last for the rest of the page. Output and settings
go in blocks of another language, such as `text`, `json` or `ini`.

Comments on the lines just above a block change how it is run:

    <!-- test: skip, REASON -->    Not run: it installs, needs root or a second machine, or is make.
    <!-- test: slow, REASON -->    Run only under the slow mark: it downloads a model or takes long.
    <!-- test: server PORT -->     Left running, once it listens, until the page ends. It must
                                   name PORT, and a free port stands for it throughout the page.
    <!-- test: needs MODULE -->    Without MODULE, the rest of the page is skipped.

A block inside a longer HTML comment runs too, so a page can make its sample files unseen.
"""

import contextlib
import importlib.util
import itertools
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

FENCE = re.compile(
    r"(?P<marks>(?:^ *<!-- test:[^\n]*-->\n+)*)^ *```(?P<language>\w*)\n(?P<code>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)
MARK = re.compile(r"(skip|slow), (\S.*)|(server) (\d+)|(needs) ([\w.]+)")
CHANGES_THE_MACHINE = re.compile(r"^\s*(sudo|make|git clone|\S*pip install|.* -m pip) ?", re.M)
PAGE_SECONDS = 900


class Block(NamedTuple):
    line: int
    language: str
    code: str
    marks: dict[str, str]


def read_blocks(text):
    """The blocks to run. One that would be missed, or must not run, is a `ValueError`."""
    blocks = []
    for fence in FENCE.finditer(text):
        line, language = text.count("\n", 0, fence.start("code")), fence["language"]
        marks = {}
        for mark in re.findall(r"<!-- test: *(.*?) *-->", fence["marks"]):
            if not (match := MARK.fullmatch(mark)):
                raise ValueError(f"line {line}: {mark!r} is not a mark that this file describes")
            marks.update([filter(None, match.groups())])
        if language in ("bash", "console", "py", "pycon", "shell"):
            raise ValueError(f"line {line}: call the language `sh` or `python`, not `{language}`")
        if language not in ("python", "sh") or "skip" in marks:
            continue
        if language == "sh" and (command := CHANGES_THE_MACHINE.search(fence["code"])):
            raise ValueError(f"line {line}: a block with `{command[1]}` needs the skip mark")
        if marks.get("server", "") not in fence["code"]:
            raise ValueError(f"line {line}: the block does not name its port")
        blocks.append(Block(line, language, textwrap.dedent(fence["code"]), marks))
    return blocks


def lacking(block):
    """The module that the block needs, if it is not installed."""
    module = block.marks.get("needs")
    return module if module and not importlib.util.find_spec(module) else None


def run_shell(code):
    """Run a block, and take over the folder and the variables that it leaves."""
    state = Path(os.environ["HOME"], "environment")
    script = f'{code}\nexport PWD; env -0 > "{state}"'
    subprocess.run(["bash", "-e", "-o", "pipefail", "-c", script], check=True)
    os.environ.update(entry.split("=", 1) for entry in state.read_text().split("\0") if entry)
    os.chdir(os.environ["PWD"])


def start_server(block, port):
    program = ["bash", "-e"] if block.language == "sh" else [sys.executable]
    server = subprocess.Popen([*program, "-c", block.code])
    while not server.poll():  # a shell that has left its server in the background ends with 0
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.1)
    sys.exit("the server ended before it listened")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def follow(page, slow):
    """The reader, who has a process of their own."""
    blocks = [block for block in read_blocks(page.read_text()) if slow or "slow" not in block.marks]
    ports = {block.marks["server"]: free_port() for block in blocks if "server" in block.marks}
    names = {"__name__": "__main__"}
    for block in itertools.takewhile(lambda block: not lacking(block), blocks):
        print(f"--- {page.name}, line {block.line}", flush=True)
        for stated, port in ports.items():
            block = block._replace(code=re.sub(rf"\b{stated}\b", str(port), block.code))
        if "server" in block.marks:
            start_server(block, ports[block.marks["server"]])
        elif block.language == "sh":
            run_shell(block.code)
        else:
            exec(compile("\n" * block.line + block.code, page, "exec"), names)


def run_page(page, folder, slow=False):
    """The exit status and the output of following a page. Whatever it started is stopped."""
    home, desk = folder / "home", folder / "desk"
    home.mkdir()
    for name in ("benchmarks", "examples", "models"):
        shutil.copytree(ROOT / name, desk / name)
    (desk / ".venv").symlink_to(sys.prefix)
    environment = {
        "HF_HOME": str(Path.home() / ".cache" / "huggingface"),
        **os.environ,
        "HOME": str(home),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    with (folder / "output").open("wb") as output:
        reader = subprocess.Popen(
            [sys.executable, "-P", "-u", __file__, page, *["slow"] * slow],
            cwd=desk,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            reader.wait(PAGE_SECONDS * (4 if slow else 1))
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(reader.pid, signal.SIGTERM)
    return reader.wait(), (folder / "output").read_text(errors="replace")


def cases():
    for page in PAGES:
        text = page.read_text()
        if re.search(r"^ *```(?!text|json)\w", text, re.MULTILINE):
            yield pytest.param(page, False, id=page.name)
        if "<!-- test: slow" in text:
            yield pytest.param(page, True, id=f"{page.name}-slow", marks=pytest.mark.slow)


@pytest.mark.parametrize(("page", "slow"), list(cases()))
def test_the_code_on_the_page_runs_as_written(page, slow, tmp_path):
    status, output = run_page(page, tmp_path, slow)
    assert status == 0, output[-6000:]
    for block in read_blocks(page.read_text()):
        if module := lacking(block):
            pytest.skip(f"ran up to line {block.line}, as {module} is not installed")


def anchors(page):
    """Those that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"]:
        for link in re.findall(r"\]\((?!https://)(.*?)\)", FENCE.sub("", page.read_text())):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken


def test_a_page_carries_its_state_stops_at_a_failure_and_leaves_no_server(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```sh\nmkdir site; cd site; export WORD=hello\n```\n"
        "<!-- test: server 8000 -->\n```sh\npython -m http.server -b 127.0.0.1 8000\n```\n"
        "<!-- test: slow, it fails -->\n```sh\nfalse\n```\n"
        "```python\nimport os\nprint(os.environ['WORD'], os.getcwd()[-4:], 8000)\n```\n"
        "```sh\nfalse\necho reached\n```\n"
    )
    status, output = run_page(page, tmp_path)
    assert status == 1
    assert "\nreached" not in output
    port = int(re.search(r"hello site (\d+)", output)[1])
    for _ in range(100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return
        time.sleep(0.1)
    pytest.fail("the server still holds its port")


@pytest.mark.parametrize(
    "text",
    ["```bash\nls\n```", "```sh\npip install x\n```", "<!-- test: skip -->\n```sh\nls\n```"],
)
def test_a_block_cannot_escape_without_a_reason(text):
    with pytest.raises(ValueError, match="line"):
        read_blocks(text)


if __name__ == "__main__":
    follow(Path(sys.argv[1]), slow="slow" in sys.argv[2:])
