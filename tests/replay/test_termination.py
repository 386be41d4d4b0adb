import os
import subprocess

from support import traffic
from support.deployment import TRIMTAB_COMMAND, wait_until


def test_sigterm_removes_the_temporary_directories(tmp_path):
    (temporary_directory := tmp_path / "tmp").mkdir()
    traffic.make_regression_log(20_000).to_csv(tmp_path / "p.csv", index=False)
    environment = os.environ | {"TMPDIR": str(temporary_directory)}
    command = [*TRIMTAB_COMMAND, "replay", "--predictions=p.csv"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE) as process:
        wait_until(lambda: len([*temporary_directory.glob("trimtab-*")]) > 1)
        process.terminate()
        assert (process.communicate()[1], process.returncode) == (b"", 143)
    assert not [*temporary_directory.iterdir()]
    assert not (tmp_path / "out").exists()
