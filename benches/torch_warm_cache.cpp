// The sequence of support/workload.rs through PyTorch's allocator. It needs a GPU; see warm_cache_vs_torch.

#include <c10/cuda/CUDACachingAllocator.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <utility>
#include <vector>

namespace allocator = c10::cuda::CUDACachingAllocator;

constexpr size_t kLiveBlocks = 1000;
constexpr size_t kSteps = 200000;
constexpr size_t kWarmUpRounds = 3;
constexpr size_t kTimedRounds = 15;

int main() {
  uint64_t state = 1;
  auto uniform = [&state] {
    state = state * 6364136223846793005ULL + 1;
    return static_cast<double>(state >> 11) / static_cast<double>(1ULL << 53);
  };
  std::vector<std::pair<size_t, size_t>> steps;
  for (size_t step = 0; step < kSteps; ++step) {
    const auto index = static_cast<size_t>(uniform() * kLiveBlocks);
    steps.emplace_back(index, static_cast<size_t>(std::exp2(9.0 + 17.0 * uniform())));
  }

  allocator::init(c10::cuda::device_count());
  std::vector<void*> live(kLiveBlocks, nullptr);
  std::vector<double> rounds;
  for (size_t round = 0; round < kWarmUpRounds + kTimedRounds; ++round) {
    const auto start = std::chrono::steady_clock::now();
    for (const auto& [index, size_bytes] : steps) {
      allocator::raw_delete(live[index]);
      live[index] = allocator::raw_alloc(size_bytes);
    }
    const std::chrono::duration<double, std::nano> elapsed = std::chrono::steady_clock::now() - start;
    rounds.push_back(elapsed.count() / kSteps);
  }
  std::sort(rounds.begin() + kWarmUpRounds, rounds.end());
  std::printf("%6.0f ns  PyTorch, raw_alloc and raw_delete\n", rounds[kWarmUpRounds + kTimedRounds / 2]);
}
