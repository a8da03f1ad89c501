"""Jobs on two GPUs, which must compute the same on our allocator as on PyTorch's."""

import pytest

RANKS = """
import sys, torch, torch.distributed as dist, vramsim
from torch.distributed.fsdp import fully_shard

def network():
    return torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(4))).cuda()

def train(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(6):
        loss = model(torch.randn(300 + 700 * step, 2048, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()

def ddp(rank):
    return train(torch.nn.parallel.DistributedDataParallel(network(), device_ids=[rank]))

def fsdp(rank):
    model = network()
    for part in [*model, model]:
        fully_shard(part)
    return train(model)

def pipeline(rank):
    "Each receive is posted before the work that leads to its send."
    stage, total = network(), 0
    for step in range(6):
        mine, theirs = (torch.randn(300 + 700 * step, 2048, device="cuda") for _ in range(2))
        if rank == 0:
            posted = dist.irecv(theirs, 1)
            dist.send(stage(mine).detach(), 1, group=forward)
            posted.wait()
        else:
            dist.recv(theirs, 0, group=forward)
            dist.send(stage(theirs).detach(), 0)
        total += theirs.sum().item()
    return total

def run_rank(rank):
    global forward
    if sys.argv[2] == "ours":
        vramsim.install()
    torch.cuda.set_device(rank)
    torch.manual_seed(0)
    device, store = torch.device("cuda", rank), dist.FileStore(f"store-{sys.argv[2]}", 2)
    dist.init_process_group("nccl", store=store, rank=rank, world_size=2, device_id=device)
    forward = dist.new_group()
    result = globals()[sys.argv[1]](rank)
    if rank == 0:
        print(result)
    dist.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(run_rank, nprocs=2)
"""


@pytest.fixture
def pair(cuda):
    if cuda.gpus < 2:
        pytest.skip("needs two GPUs")
    return cuda


@pytest.mark.parametrize("job", ["ddp", "fsdp", "pipeline"])
def test_two_ranks_compute_the_same(pair, job):
    (pair.folder / "job.py").write_text(RANKS)
    theirs, ours = (pair.python("job.py", job, it, devices=2).stdout for it in ["theirs", "ours"])
    assert ours == theirs != ""


def test_copies_between_peers_arrive_while_pages_move(pair):
    job = """
import torch, vramsim
vramsim.install()
for step in range(20):
    first = torch.randn((step * 7 % 11 + 1) << 22, device="cuda:0")
    second = first.to("cuda:1", non_blocking=True) * 2
    assert torch.equal(second.to("cuda:0"), first * 2)
"""
    pair.run(job, devices=2)
