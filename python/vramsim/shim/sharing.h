// Tensors that go to other processes, and those that come from them.
#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include <fstream>
#include <mutex>
#include <unordered_map>

#include "convert.h"

namespace vramsim {

// Whether PyTorch's allocator, in another process, is likely to be allowed to take our descriptors.
inline bool may_descriptors_be_taken() {
  constexpr long kOpenProcess = 434, kTakeDescriptor = 438;
  const int process = syscall(kOpenProcess, getpid(), 0);
  const int copy = syscall(kTakeDescriptor, process, process, 0);
  close(process), close(copy);
  int tracing_scope = 0;
  std::ifstream("/proc/sys/kernel/yama/ptrace_scope") >> tracing_scope;
  return copy >= 0 && (tracing_scope == 0 || geteuid() == 0);
}

inline theirs::ShareableHandle share(void* pointer) {
  uint64_t base = 0, size_bytes = 0;
  check(vramsim_find_base(to_address(pointer), &base, &size_bytes));
  theirs::ShareableHandle shared{static_cast<ptrdiff_t>(to_address(pointer) - base), {}};
  const auto keep = [&](const Text& handle) { shared.handle = to_string(handle); };
  for_each<Text>(keep, vramsim_share_pages, to_address(pointer));
  if (shared.handle.empty()) {
    cudaIpcMemHandle_t legacy;
    C10_CUDA_CHECK(cudaIpcGetMemHandle(&legacy, to_pointer(base)));
    shared.handle.assign(legacy.reserved, sizeof legacy.reserved);
  } else if (static const bool is_allowed = may_descriptors_be_taken(); !is_allowed) {
    TORCH_WARN_ONCE("vramsim: this system forbids pidfd_getfd, which PyTorch's allocator needs to "
                    "receive this tensor. Install vramsim in the receiver too, as `vramsim run` does, "
                    "or allocate the tensor after _set_allocator_settings('expandable_segments:False').");
  }
  return shared;
}

// Tensors in the same pages share one mapping.
class Receiver {
 public:
  std::shared_ptr<void> open(const std::string& handle, theirs::CUDAAllocator& pytorchs) {
    std::unique_lock lock(mutex_);
    if (const auto found = open_.find(handle); found != open_.end()) {
      if (auto mapping = found->second.lock()) return mapping;
    }
    lock.unlock();
    Received* pages = nullptr;
    uint64_t address = 0;
    check(vramsim_receive({handle.data(), handle.size()}, c10::cuda::current_device(), &pages, &address));
    if (!pages) return pytorchs.getIpcDevPtr(handle);
    const std::shared_ptr<void> mapping(to_pointer(address),
                                        [this, handle, pages](void*) { close(handle, pages); });
    lock.lock();
    open_[handle] = mapping;
    return mapping;
  }

 private:
  void close(const std::string& handle, Received* pages) noexcept {
    const Outcome failure(vramsim_close_received(pages));
    if (failure && failure->kind == Failure::Kind::Gone) return;
    if (failure) fprintf(stderr, "%s\n", to_string(failure->message).c_str());
    const std::lock_guard lock(mutex_);
    if (const auto found = open_.find(handle); found != open_.end() && found->second.expired()) {
      open_.erase(found);
    }
  }

  std::mutex mutex_;
  std::unordered_map<std::string, std::weak_ptr<void>> open_;
};

}  // namespace vramsim
