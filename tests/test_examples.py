"""The SLURM scripts, with stubs of `srun` and `scontrol`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from attncache import cache_info
from tests.ranks import LOOPBACK, get_latest_checkpoint_step
from tests.support import find_free_port

EXAMPLES = Path(__file__).parents[1] / "examples"
SCONTROL_STUB = 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" > "$HOME/scontrol"; fi'
SRUN_STUB = """echo "$1" "$2" > "$HOME/srun options"; shift 2
for rank in 0 1; do SLURM_PROCID=$rank SLURM_LOCALID=$rank "$@" & tasks="$tasks $!"; done
until [ -s "$HOME/my run/metrics.jsonl" ] || ! kill -0 $tasks; do sleep 0.1; done
kill -USR1 $tasks
for task in $tasks; do wait $task; done
"""


@pytest.fixture
def sbatch(tmp_path):
    """A function that runs an example script with the stubs, and returns its exit status."""
    for name, body in (("srun", SRUN_STUB), ("scontrol", SCONTROL_STUB)):
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    search_path = os.pathsep.join(
        [str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]]
    )

    def run_script(script, *arguments, **variables):
        environment = os.environ | LOOPBACK | {"PATH": search_path, "HOME": str(tmp_path)}
        environment |= {name: str(value) for name, value in variables.items()}
        command = ["bash", EXAMPLES / script, *arguments]
        return subprocess.run(command, env=environment, timeout=300).returncode

    return run_script


def test_array_task_extracts_its_partition(sbatch, images, tmp_path):
    cache_path = tmp_path / "cache"
    options = ["--cache", cache_path, "--recipe=tiny", "--teacher=dino", "--shard-size=2"]
    task = {"SLURM_ARRAY_TASK_ID": 1, "SLURM_ARRAY_TASK_COUNT": 2}
    assert sbatch("extract.sbatch", images, *options, **task) == 0
    assert cache_info(cache_path).fields["dino"].missing_shards == [0, 2]


def test_training_job_checkpoints_and_requeues_on_sigusr1(sbatch, cache, tmp_path):
    run_directory = tmp_path / "my run"
    arguments = ["--cache", cache.path, "--source=sam", "--steps=100000", "--out", run_directory]
    job = {"SLURM_JOB_ID": 7, "SLURM_NTASKS": 2, "SLURM_CPUS_PER_TASK": 8}
    assert sbatch("train.sbatch", *arguments, **job, MASTER_PORT=find_free_port()) == 75
    assert "--cpus-per-task=8" in (tmp_path / "srun options").read_text()
    assert get_latest_checkpoint_step(run_directory) > 0
    assert (tmp_path / "scontrol").read_text() == "requeue 7\n"
