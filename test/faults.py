"""Runs train_gpt with a fault at an exact moment, through fault_library.c."""

import contextlib
import os
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

from program import PROGRAM, ROOT

TINY = ["--layers", 1, "--width", 8, "--heads", 2, "--context", 8, "--batch", 2, "--eval-windows", 2]


@dataclass
class Faults:
    library: Path

    @classmethod
    def build(cls, folder):
        library = folder / "faults.so"
        source = ROOT / "test/fault_library.c"
        subprocess.run(["cc", "-D_GNU_SOURCE", "-shared", "-fPIC", source, "-ldl", "-o", library], check=True)
        return cls(library)

    def start(self, arguments, cwd=None, **fault):
        """The keywords are `at`, `signal`, `size` and `trace`."""
        environment = {f"FAULT_{name.upper()}": str(int(value)) for name, value in fault.items()}
        environment |= {"LD_PRELOAD": str(self.library), "ASAN_OPTIONS": "verify_asan_link_order=0"}
        return subprocess.Popen(
            [PROGRAM, *map(str, arguments)],
            cwd=cwd,
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="surrogateescape",
        )

    def run(self, arguments, cwd=None, **fault):
        """Returns the status and stderr."""
        process = self.start(arguments, cwd, **fault)
        said = process.communicate(timeout=300)[1]
        return process.returncode, said

    def calls(self, arguments, cwd=None):
        """Runs without a fault, and returns the calls as pairs of a function and a path."""
        status, said = self.run(arguments, cwd, trace=1)
        assert status == 0, said
        return [tuple(line.split(" ", 2)[1:]) for line in said.splitlines() if line.startswith("call ")]

    def changes(self, arguments, cwd=None):
        """Returns the calls that `at` counts, from 1."""
        return [call for call in self.calls(arguments, cwd) if call[0] != "readdir"]

    @contextlib.contextmanager
    def paused(self, arguments, at):
        """Holds the program before that call. Afterwards it has ended, and `said` is its stderr."""
        process = self.start(arguments, at=at, signal=signal.SIGSTOP)
        os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        assert process.poll() is None, process.communicate()
        try:
            yield process
        finally:
            process.send_signal(signal.SIGCONT)
            process.said = process.communicate(timeout=300)[1]


def contents(path):
    """Returns the bytes of a file, or of each file in a folder, by its relative path."""
    files = [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]
    return {str(file.relative_to(path)): file.read_bytes() for file in files}
