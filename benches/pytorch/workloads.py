"""PyTorch jobs that ask for the same memory on every run. Each yields after a step, for ever.

Shapes come from a seeded Python generator, never from values computed on the GPU.
"""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torchvision
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import (
    BertConfig,
    BertForMaskedLM,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
)

Steps = Iterator[None]


def tokens(batch: int, length: int, vocabulary: int) -> Any:
    return torch.randint(1, vocabulary, (batch, length), device="cuda")


def endless(make: Callable[[], Any]) -> Iterator[Any]:
    return (make() for _ in itertools.count())


def train(model: Any, batches: Iterable[Any], loss_of: Callable[[Any], Any], amp: bool) -> Steps:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4)
    for batch in batches:
        with torch.autocast("cuda", torch.bfloat16, enabled=amp):
            loss = loss_of(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        del loss, batch
        yield


def small_llama(layers: int) -> Any:
    config = LlamaConfig(
        hidden_size=1024,
        intermediate_size=2816,
        num_hidden_layers=layers,
        num_attention_heads=16,
        num_key_value_heads=4,
        vocab_size=32000,
    )
    with torch.device("cuda"):
        return LlamaForCausalLM(config)


def gpt2_varlen() -> Steps:
    """GPT-2 training on batches padded to their longest row."""
    rng = random.Random(1)
    with torch.device("cuda"):
        model = GPT2LMHeadModel(GPT2Config()).train()
    batches = endless(lambda: tokens(4, rng.randint(128, 900), 50000))
    return train(model, batches, lambda x: model(x, labels=x).loss, amp=True)


def bert_mlm() -> Steps:
    """BERT-base masked language modelling, 512 tokens, fp32."""
    with torch.device("cuda"):
        model = BertForMaskedLM(BertConfig(attn_implementation="eager")).train()
    batches = endless(lambda: tokens(6, 512, 30000))
    return train(model, batches, lambda x: model(x, labels=x).loss, amp=False)


def resnet_multiscale() -> Steps:
    """ResNet-50 training with a new resolution on each step."""
    rng = random.Random(2)
    model = torchvision.models.resnet50().cuda()
    sides = endless(lambda: 32 * rng.randint(4, 10))
    batches = (torch.randn(48, 3, side, side, device="cuda") for side in sides)
    return train(model, batches, lambda x: model(x).float().logsumexp(1).mean(), amp=True)


def llama_generate(batch: int = 24) -> Steps:
    """Decoding with a key-value cache that grows by concatenation."""
    rng = random.Random(3)
    model = small_llama(4).bfloat16().eval()
    while True:
        with torch.no_grad():
            out = model(tokens(batch, rng.randint(400, 1500), 32000), use_cache=True)
            for _ in range(24):
                out = model(out.logits[:, -1:].argmax(-1), past_key_values=out.past_key_values)
        yield


def lora_checkpointed() -> Steps:
    """LoRA fine-tuning with activation checkpointing and varying lengths."""
    rng = random.Random(4)
    model = small_llama(8).train()
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    model = get_peft_model(model, LoraConfig(r=16, target_modules=["q_proj", "v_proj"]))
    batches = endless(lambda: tokens(6, rng.randint(200, 1600), 32000))
    return train(model, batches, lambda x: model(x, labels=x, use_cache=False).loss, amp=True)


def experts() -> Steps:
    """A mixture of experts whose routing is uneven and changes on each step."""
    rng, rows = random.Random(5), 16384

    def expert() -> Any:
        return nn.Sequential(nn.Linear(768, 3072), nn.GELU(), nn.Linear(3072, 768))

    model = nn.ModuleList(nn.ModuleList(expert() for _ in range(8)) for _ in range(4)).cuda()

    def loss_of(x: Any) -> Any:
        for layer in model:
            cuts = itertools.pairwise([0, *sorted(rng.sample(range(1, rows), 7)), rows])
            x = x + torch.cat([f(x[a:b]) for f, (a, b) in zip(layer, cuts, strict=True)])
        return x.square().mean()

    return train(model, endless(lambda: torch.randn(rows, 768, device="cuda")), loss_of, amp=True)


def prefetch_streams() -> Steps:
    """Batches uploaded on a side stream and handed over with record_stream."""
    rng = random.Random(6)
    model = torchvision.models.resnet18().cuda()
    side = torch.cuda.Stream()

    def batches() -> Iterator[Any]:
        while True:
            size = 32 * rng.randint(5, 14)
            with torch.cuda.stream(side):
                x = torch.empty(32, 3, size, size, pin_memory=True).cuda(non_blocking=True)
                x = x.nan_to_num().clamp(-1, 1)
            torch.cuda.current_stream().wait_stream(side)
            x.record_stream(torch.cuda.current_stream())
            yield x

    return train(model, batches(), lambda x: model(x).float().logsumexp(1).mean(), amp=False)


def graphs_and_pools() -> Steps:
    """A step captures four CUDA graphs that share a pool, then enters a MemPool twice."""
    layers = [nn.Sequential(nn.Linear(2048, 2048), nn.ReLU()) for _ in range(6)]
    model = nn.Sequential(*layers).cuda()

    def step() -> None:
        kept, pool = [], None
        for rows in (2048, 1024, 512, 256):
            x = torch.randn(rows, 2048, device="cuda")
            model(x)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool):
                y = model(x)
            pool = graph.pool()
            graph.replay()
            kept.append((graph, x, y))
        user_pool = torch.cuda.MemPool()
        for rows in (3000, 700):
            with torch.cuda.use_mem_pool(user_pool):
                inside = model(torch.randn(rows, 2048, device="cuda"))
            outside = model(torch.randn(rows, 2048, device="cuda"))
        del kept, graph, x, y, inside, user_pool
        torch.cuda.empty_cache()
        model(outside)

    return endless(torch.no_grad()(step))


def cudnn_benchmark() -> Steps:
    """One convolution under cudnn.benchmark, whose search asks for a large workspace."""
    torch.backends.cudnn.benchmark = True
    x = torch.randn(1, 256, 200, 200, device="cuda", requires_grad=True)
    convolution = nn.Conv2d(256, 256, 3, padding=1).cuda()
    return endless(lambda: convolution(x).mean().backward())


def churn() -> Steps:
    """A step is 1,000 random requests and frees on three streams, and now and then empty_cache."""
    rng = random.Random(7)
    streams = [torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()]
    edges = [512, 1 << 20, 2 << 20, 10 << 20, 20 << 20, 128 << 20]
    live: list[Any] = []
    for done in itertools.count(1):
        roll = rng.random()
        if roll < 0.001:
            torch.cuda.empty_cache()
        elif live and (roll < 0.45 or len(live) > 300):
            live.pop(rng.randrange(len(live)))
        else:
            if roll > 0.95:
                size = rng.choice(edges) + rng.randint(-1, 1)
            else:
                size = int(2 ** rng.uniform(0, 28.3))
            owner, user = rng.choices(streams, [6, 2, 1])[0], rng.choice(streams)
            with torch.cuda.stream(owner):
                live.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
            if rng.random() < 0.2:
                live[-1].record_stream(user)
                with torch.cuda.stream(user):
                    torch.cuda._sleep(200_000)
        if done % 1000 == 0:
            yield


def compiled_graphs() -> Steps:
    """Training under torch.compile's CUDA graph trees, which checkpoint and restore a pool."""
    rng = random.Random(8)
    layers = [nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024)) for _ in "123"]
    model = nn.Sequential(*layers).cuda()
    compiled = torch.compile(model, mode="reduce-overhead", dynamic=False)
    batches = endless(lambda: torch.randn(512 * rng.choice([1, 2, 5]), 1024, device="cuda"))
    return train(model, batches, lambda x: compiled(x).square().mean(), amp=False)


def long_serving() -> Steps:
    """llama_generate, for over a million allocator events."""
    return llama_generate(batch=8)


@dataclass(frozen=True)
class Workload:
    start: Callable[[], Steps]
    first_steps: int
    """The run whose memory is measured. It is also the warm-up."""
    tight_mib: int | None = None
    """A limit under which PyTorch's default allocator fails."""
    needs_the_gpu_alone: bool = False
    """Its memory depends on timing, or on what is free."""
    empties_the_cache: bool = False
    """It does so in every step, so its time is mostly the driver's."""


WORKLOADS = {
    workload.start.__name__: workload
    for workload in [
        Workload(gpt2_varlen, 10, tight_mib=6186),
        Workload(bert_mlm, 3),
        Workload(resnet_multiscale, 8),
        Workload(llama_generate, 3),
        Workload(lora_checkpointed, 6, tight_mib=3826),
        Workload(experts, 12, tight_mib=3278),
        Workload(prefetch_streams, 16),
        Workload(graphs_and_pools, 1, empties_the_cache=True),
        Workload(cudnn_benchmark, 2, needs_the_gpu_alone=True),
        Workload(churn, 6, needs_the_gpu_alone=True, empties_the_cache=True),
        Workload(compiled_graphs, 12),
        Workload(long_serving, 90),
    ]
}
