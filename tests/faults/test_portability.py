"""Nothing in the source assumes Linux."""

import ast
import re
import sys
from pathlib import Path, PureWindowsPath

import like_windows
import own_process
import pytest

import onnxpress
from onnxpress.export.modules.request import names_module, split_code

SOURCE = Path(onnxpress.__file__).parent
BANNED = {
    *(f"os.{name}" for name in (*like_windows.ABSENT_FUNCTIONS, "link")),
    *(f"signal.{name}" for name in ("SIGKILL", "SIGHUP", "SIGPIPE", "SIGALRM", "SIGUSR1", "alarm", "pause")),
    *("fcntl", "resource", "pwd", "grp", "termios", "pty", "multiprocessing", "mmap.mmap", "np.memmap"),
    *("tempfile.NamedTemporaryFile", "symlink_to", "hardlink_to", "preexec_fn", "pass_fds", "shell"),
}
# Each of these has another way for systems that lack it.
ALLOWED = {
    "graph/writing.py": {"os.link"},
    "disk/cache.py": {"os.geteuid"},
    "runtime/fused/team.py": {"os.sched_getaffinity"},
    "runtime/fused/kernels/compiler.py": {"os.register_at_fork"},
    "evaluation/memory.py": {"/sys/"},
    "evaluation/timing.py": {"resource", "/proc/"},
}


def assumptions(code):
    for node in ast.walk(ast.parse(code)):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
        elif isinstance(node, ast.Attribute):
            names = [f"{getattr(node.value, 'id', '')}.{node.attr}", node.attr]
        elif isinstance(node, ast.keyword):
            names = [node.arg]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from re.findall(r"^/(?:proc|sys|dev|tmp|usr|etc)\b/?", node.value)
        elif isinstance(node, ast.Call) and takes_the_systems_encoding(node):
            yield "no encoding"
        yield from BANNED.intersection(names)


def takes_the_systems_encoding(call):
    name, keywords = ast.unparse(call.func), {keyword.arg for keyword in call.keywords}
    modes = [argument.value for argument in call.args if isinstance(argument, ast.Constant)]
    is_text_mode = any(re.fullmatch(r"[rwax]\+?t?", str(mode)) for mode in modes) or not call.args
    opens_text = (name == "open" or name.endswith((".open", ".fdopen"))) and is_text_mode and "archive" not in name
    is_text = opens_text or name.endswith((".read_text", ".write_text"))
    is_text |= name.endswith("TextIOWrapper") and len(call.args) == 1
    is_text |= name.startswith("subprocess.") and "text" in keywords
    return is_text and "encoding" not in keywords


@pytest.mark.parametrize(
    "code",
    [
        *("os.preadv(1, [], 0)", "from os import fork", "import resource", "p.symlink_to(q)", "Path('/proc/self')"),
        *("p.read_text()", "p.open('w')", "p.open()", "subprocess.run(c, text=True)"),
    ],
)
def test_the_scan_finds(code):
    assert list(assumptions(code))


def test_the_source_calls_nothing_that_another_system_lacks():
    found = {
        path.relative_to(SOURCE).as_posix(): set(assumptions(path.read_text(encoding="utf-8")))
        for path in SOURCE.rglob("*.py")
    }
    assert {name: own for name, own in found.items() if own} == ALLOWED


def test_every_file_name_suits_every_system(bundles):
    for folder in (SOURCE, *bundles):
        names = [path.relative_to(folder) for path in folder.rglob("*")]
        assert len({str(name).lower() for name in names}) == len(names)
        for name in (name.name for name in names):
            assert not re.search(r'[<>:"|?*\\]|[. ]$|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)', name, re.IGNORECASE)


@pytest.mark.parametrize("file", [r"C:\models\net.py", "C:/my models/net.py", "C:net.py", r"\\host\share\net.py"])
def test_a_drive_letter_is_not_taken_for_the_colon_before_a_class(file):
    path, name = split_code(f"{file}:Net")
    assert (PureWindowsPath(str(path)), name) == (PureWindowsPath(file), "Net")
    assert not names_module(str(PureWindowsPath(file).with_suffix(".onnx")))


@pytest.mark.skipif(sys.platform != "linux", reason="finds open files through /proc")
def test_outputs_are_written_and_replaced_under_the_rules_of_windows(model, tmp_path):
    assert own_process.status(own_process.start(like_windows.use_every_output_twice, model, tmp_path)) == 0
