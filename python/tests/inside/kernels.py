"""What needs a real GPU."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import config, cudagraph_trees

from . import IS_GUARDED, IS_PLAIN, MIB, clean_slate, limit, mib  # noqa: F401


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512)).cuda()


def test_a_slow_stream_reads_what_was_written_before_the_free():
    side, sums = torch.cuda.Stream(), []
    for value in range(1, 9):
        block = mib(8 * value).fill_(value)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(20_000_000)
            sums.append(block.sum())
        block.record_stream(side)
        del block
        mib(8 * value).zero_()
    torch.cuda.synchronize()
    assert [int(total) for total in sums] == [8 * MIB * value**2 for value in range(1, 9)]


def test_memory_that_changes_streams_is_not_overwritten_early():
    streams, sums = [torch.cuda.Stream(), torch.cuda.Stream()], []
    for value in range(1, 9):
        with torch.cuda.stream(streams[value % 2]):
            block = mib(96).fill_(value)
            torch.cuda._sleep(20_000_000)
            sums.append(block.max())
            del block
    torch.cuda.synchronize()
    assert [int(largest) for largest in sums] == list(range(1, 9))


def test_a_third_stream_cannot_overwrite_what_the_main_one_still_reads():
    """PyTorch lets the owner wait for the reader before its next work, with no record_stream."""
    main, owner, third = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()
    least = []
    for value in range(1, 5):
        owner.wait_stream(main)
        with torch.cuda.stream(owner):
            block = mib(96).fill_(value)
        main.wait_stream(owner)
        torch.cuda._sleep(100_000_000)
        least.append(block.min())
        del block
        with torch.cuda.stream(third):
            mib(96).zero_()
    assert [int(value) for value in least] == [1, 2, 3, 4]


def test_graphs_replay_correctly_while_other_memory_comes_and_goes():
    model, graphs, pool = network(), [], None
    with torch.no_grad():
        for rows in (4096, 700):
            x, graph = torch.randn(rows, 512, device="cuda"), torch.cuda.CUDAGraph()
            model(x)
            with torch.cuda.graph(graph, pool=pool):
                y = model(x)
            pool = graph.pool()
            graphs.append((graph, x, y))
        for step in range(4):
            for graph, x, y in graphs:
                torch.cuda.empty_cache()
                bystander = mib(50 + 30 * step).fill_(7)
                x.normal_()
                graph.replay()
                torch.testing.assert_close(y, model(x))
                assert bool((bystander == 7).all())


def test_a_graph_with_a_side_stream_replays_correctly():
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    x = torch.ones(4 * MIB, device="cuda")
    with torch.cuda.graph(graph):
        y = x
        for _ in range(6):
            doubled = y * 2
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                y = doubled + 1
            doubled.record_stream(side)
            y.record_stream(torch.cuda.current_stream())
            torch.cuda.current_stream().wait_stream(side)
    graph.replay()
    assert bool((y == 127).all())


def test_an_oom_inside_a_capture_leaves_the_allocator_usable():
    limit(100)
    graph = torch.cuda.CUDAGraph()
    with pytest.raises(torch.OutOfMemoryError), torch.cuda.graph(graph):
        mib(10).zero_()
        mib(200)
    del graph
    assert int(mib(90).fill_(1).min()) == 1


def test_reduce_overhead_trains_as_eager_does():
    if IS_GUARDED:
        pytest.skip("compiling once for each back end is enough")
    eager = network()
    graphed = copy.deepcopy(eager)
    losses = []
    with config.patch({"triton.slow_path_cudagraph_asserts": True}):
        compiled = torch.compile(graphed, mode="reduce-overhead", dynamic=False)
        for model, call in [(eager, eager), (graphed, compiled)]:
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            torch.manual_seed(1)
            losses.append([])
            for rows in [256] * 3 + [1024] * 3 + [256, 1024]:
                loss = call(torch.randn(rows, 512, device="cuda")).square().mean()
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                losses[-1].append(loss.item())
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)
    assert not counters["inductor"]["cudagraph_skips"]
    assert cudagraph_trees.get_manager(0, create_if_none_exists=False).roots
    torch._dynamo.reset()


def test_cudnns_search_gets_a_bounded_workspace():
    x = torch.randn(1, 256, 200, 200, device="cuda", requires_grad=True)
    convolution = nn.Conv2d(256, 256, 3, padding=1).cuda()
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        convolution(x).mean().backward()
    assert torch.cuda.max_memory_reserved() < 1536 * MIB


def test_a_loader_with_pinned_memory_feeds_the_gpu():
    loader = torch.utils.data.DataLoader(range(64), 8, num_workers=2, pin_memory=True)
    assert sum(int(batch.cuda(non_blocking=True).sum()) for batch in loader) == 2016


def test_nccl_reduces_our_memory():
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(network())
        plain, x = network(), torch.randn(64, 512, device="cuda")
        for each in (model, plain):
            each(x).sum().backward()
        for ours, expected in zip(model.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, expected.grad)
    finally:
        torch.distributed.destroy_process_group()
