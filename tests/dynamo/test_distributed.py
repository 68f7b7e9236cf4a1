import subprocess
import sys
from pathlib import Path


def test_two_processes_end_with_the_weights_of_one(tmp_path):
    script = Path(__file__).parents[1] / "support" / "data_parallel.py"
    commands = ([sys.executable, script, str(rank), tmp_path / "store"] for rank in range(2))
    processes = [subprocess.Popen(each, stdout=subprocess.PIPE, text=True) for each in commands]
    try:
        outputs = [each.communicate(timeout=240)[0] for each in processes]
    finally:
        for each in processes:
            each.kill()
    assert [each.returncode for each in processes] == [0, 0]
    assert [len(each.splitlines()) for each in outputs] == [4, 4]
