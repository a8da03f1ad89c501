"""Programs that hang, stall or break if the allocator waits where PyTorch's would not."""

import pytest
import torch

from . import clean_slate, mib  # noqa: F401


def test_receive_posted_early():
    """A kernel waits for a flag that later work sets, as an early irecv does, for up to 3 s."""
    cupy = pytest.importorskip("cupy")

    wait = cupy.RawKernel(
        r"""extern "C" __global__ void wait(volatile int* flag) {
        long long start = clock64();
        while (!flag[0] && clock64() - start < 5000000000LL) {}
        flag[1] = flag[0]; }""",
        "wait",
    )
    flag = torch.ones(2, dtype=torch.int32, device="cuda")
    network, loader = torch.cuda.Stream(), torch.cuda.Stream()

    def post():
        with cupy.cuda.ExternalStream(network.cuda_stream):
            wait((1,), (1,), (cupy.uint64(flag.data_ptr()),))

    post()
    torch.cuda.synchronize()
    flag.fill_(0)
    with torch.cuda.stream(loader):
        mib(512).fill_(1)
    torch.cuda.synchronize()
    post()
    mib(512).fill_(1)
    flag[:1].fill_(1)
    torch.cuda.synchronize()
    assert flag[1].item() == 1, "deadlock: the receive ended only by its time-out"


def test_compute_beside_a_long_transfer():
    network, loader = torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda._sleep(1)
    with torch.cuda.stream(loader):
        mib(512).fill_(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(network):
        torch.cuda._sleep(4_000_000_000)
    mib(512).fill_(1)
    torch.cuda.current_stream().synchronize()
    assert not network.query()


def test_another_librarys_capture():
    cupy = pytest.importorskip("cupy")

    loader, theirs = torch.cuda.Stream(), cupy.cuda.Stream(non_blocking=True)
    array = cupy.zeros(8)
    array += 1
    with torch.cuda.stream(loader):
        mib(512)
    torch.cuda.synchronize()
    with theirs:
        theirs.begin_capture(cupy.cuda.runtime.streamCaptureModeRelaxed)
        array += 1
        mib(512)
        graph = theirs.end_capture()
    graph.launch()
    assert array.sum() == 16
