import platform
import subprocess
import sys

import pytest

# glibc's `malloc_stats` prints a section for each arena to stderr.
SCRIPT = """
import ctypes, sys, threading
from trimtab.agents.allocator import use_single_malloc_arena
if sys.argv[1] == "True":
    use_single_malloc_arena()
thread = threading.Thread(target=bytearray, args=[10_000])
thread.start()
thread.join()
ctypes.CDLL(None).malloc_stats()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize(("is_limited", "arena_count"), [(True, 1), (False, 2)])
def test_threads_share_one_arena(monkeypatch, is_limited, arena_count):
    monkeypatch.delenv("MALLOC_ARENA_MAX", raising=False)
    result = subprocess.run([sys.executable, "-c", SCRIPT, str(is_limited)], capture_output=True, text=True, check=True)
    assert result.stderr.count("Arena ") == arena_count
