"""A guard whose process forks or exits while its thread is still connecting."""

import os
import subprocess
import sys

import pytest
from support import traffic

SCRIPT_HEADER = """
import atexit, os, sys, time
from importlib import import_module
from trimtab import Guard

def open_guard():
    return Guard("eta", sys.argv[1], prefix=sys.argv[2], cache_dir=sys.argv[3])

def check_request(guard, request_id):
    return guard.check(request_id, {"load": 0.5, "zone": "north"}, 100.0)
"""
FORK_WHILE_CONNECTING_SCRIPT = """
guard, child_pids = open_guard(), []
check_request(guard, "parent")
start_reader, start_writer = os.pipe()
for child_index in range(30):
    if not (pid := os.fork()):
        os.read(start_reader, 1)
        check_request(guard, child_index)
        guard.close(30)
        os._exit(guard.stats().dropped)
    child_pids.append(pid)
    time.sleep(0.0005 if child_index < 10 else 0.008)
os.write(start_writer, bytes(30))
assert not any([os.waitpid(pid, 0)[1] for pid in child_pids])
"""
EXIT_WHILE_CONNECTING_SCRIPT = """
import kafka
atexit.register(lambda: (time.sleep(0.5), check_request(guard, "in an exit handler")))
guard = open_guard()
check_request(guard, "just before the exit")
"""
MULTIPROCESSING_CHILD_SCRIPT = """
import multiprocessing
guard = open_guard()
child = multiprocessing.get_context("fork").Process(target=check_request, args=(guard, "in a child that never closes"))
child.start()
child.join()
"""
BACKGROUND_IMPORTS_SCRIPT = """
from trimtab.guard.process import BACKGROUND_IMPORTS
list(map(import_module, BACKGROUND_IMPORTS))
preloaded_modules = set(sys.modules)
with open_guard() as guard:
    while not guard.stats().policy_version:
        time.sleep(0.05)
    check_request(guard, "with a policy")
    guard.label("with a policy", 101.0)
assert set(sys.modules) == preloaded_modules, set(sys.modules) - preloaded_modules
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_no_event_is_lost_to_a_fork_or_an_exit_while_the_guard_connects(deployment):
    deployment.write_config(with_source_topics=False, eta=deployment.write_reference(traffic.make_reference()))
    deployment.start_worker()
    deployment.wait_for_status("eta", lambda status: status["policy_version"])
    scripts = (
        FORK_WHILE_CONNECTING_SCRIPT,
        EXIT_WHILE_CONNECTING_SCRIPT,
        MULTIPROCESSING_CHILD_SCRIPT,
        BACKGROUND_IMPORTS_SCRIPT,
    )
    for script_index, script in enumerate(scripts):
        arguments = deployment.broker.address, deployment.prefix, deployment.directory / f"cache-{script_index}"
        subprocess.run([sys.executable, "-c", SCRIPT_HEADER + script, *arguments], check=True, timeout=60)
    status = deployment.wait_for_status("eta", lambda status: status["labels_joined"], timeout_seconds=30)
    assert (status["predictions"], status["guard_drops"]) == (31 + 2 + 1 + 1, 0)
