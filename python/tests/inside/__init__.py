"""Tests that share one process with the allocator installed. test_allocator.py starts it."""

import gc

import pytest
import torch
import vramsim

vramsim.install()

MIB = 1 << 20
IS_GUARDED = "guard_blocks:True" in vramsim.installed_conf()
IS_PLAIN = vramsim.installed_conf() == "backend:native"


def mib(size, device="cuda"):
    return torch.empty(size * MIB, dtype=torch.uint8, device=device)


def limit(size_mib):
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(size_mib * MIB / total)


@pytest.fixture(autouse=True)
def clean_slate():
    """Every test must give all its memory back."""
    torch.cuda.init()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)
    torch.cuda.memory._record_memory_history(None)
    gc.collect()
    torch.cuda.synchronize()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    left = (torch.cuda.memory_allocated(), torch.cuda.memory_reserved())
    assert left == (0, 0), left
