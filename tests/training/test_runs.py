"""Training and generation over many steps, alone and on two ranks."""

import subprocess
import sys
from pathlib import Path

import torch

import fuser
from tests.support import DEVICE, assert_matches
from tests.training.models import gpt2
from tools.generate import WARM_UP_STEPS, generate_both_ways
from tools.train_gpt import TOLERANCE, train


def test_a_gpt_follows_eagers_loss():
    with fuser.profile() as seen:
        ours, eager = (train(8, None, torch.device(DEVICE), compiled) for compiled in (True, False))
    assert seen.launches and ours[-1] < 0.7 * ours[0]
    assert_matches(ours, eager, TOLERANCE)


def test_generation_stops_compiling():
    model, batch = gpt2(dropout=0.0)
    ours, eager, steps = generate_both_ways(model.to(DEVICE).eval(), batch["input_ids"][:1, :4].to(DEVICE), 8)
    assert torch.equal(ours, eager) and all(step.launches for step in steps)
    assert sum(bool(step.compiles) for step in steps[WARM_UP_STEPS:]) <= 1


def test_collectives_keep_their_order(tmp_path):
    import torch.distributed as dist
    from torch.distributed._functional_collectives import all_gather_tensor, all_reduce

    def fn(x):
        early = all_reduce(x.sin(), "sum", dist.group.WORLD)
        gathered = all_gather_tensor(x.cos(), 0, dist.group.WORLD)
        dist.all_reduce(x)
        return gathered * 2, early + x

    dist.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        with fuser.profile() as seen:
            got = torch.compile(fn, backend="fuser", options={"target": "sim"})(x := torch.randn(40))
        assert_matches([y + 0 for y in got], [y + 0 for y in fn(x)])
    finally:
        dist.destroy_process_group()
    started = [name.split(".")[1] for name in seen.library_calls if "wait" not in name]
    assert seen.launches and started == ["all_reduce", "all_gather_into_tensor", "all_reduce"]


def test_two_ranks_follow_eagers_loss():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", "-m", "tools.train_gpt", "--parallel=ddp", "--steps=3"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=900)
    assert run.returncode == 0 and run.stdout.count("launches a step") == 2, run.stdout + run.stderr
