// Crossing between C++ and the allocator: failures come in as exceptions, and none goes out.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <exception>
#include <memory>
#include <string>

#include "vramsim.h"

namespace vramsim {

namespace theirs = c10::cuda::CUDACachingAllocator;

struct DropFailure {
  void operator()(Failure* failure) const { vramsim_drop_failure(failure); }
};
using Outcome = std::unique_ptr<Failure, DropFailure>;

inline std::string to_string(const Text& text) { return {text.bytes, text.length}; }

inline bool is_oom(const Failure& failure) {
  return failure.kind == Failure::Kind::OutOfMemory || failure.kind == Failure::Kind::Rejected;
}

inline void check(const Outcome& failure) {
  if (C10_LIKELY(!failure)) return;
  const std::string message = to_string(failure->message);
  TORCH_CHECK_WITH(OutOfMemoryError, !is_oom(*failure), message);
  TORCH_CHECK(false, message);
}

inline void check(Failure* failure) { check(Outcome(failure)); }

// For calls that PyTorch makes from destructors, which also run at exit and after a fork.
inline void check_unless_gone(Failure* raw) {
  const Outcome failure(raw);
  if (failure && failure->kind != Failure::Kind::Gone) check(failure);
}

// Passes a function as a visitor, and keeps what it throws for later.
template <typename Item, typename Function>
struct Visit {
  Function function;
  std::exception_ptr thrown;

  operator Visitor<Item>() {
    return {this, [](void* state, const Item* item) noexcept {
              auto& self = *static_cast<Visit*>(state);
              try {
                self.function(*item);
              } catch (...) {
                if (!self.thrown) self.thrown = std::current_exception();
              }
            }};
  }

  void rethrow() const {
    if (thrown) std::rethrow_exception(thrown);
  }
};

// Makes a call whose last argument is a visitor.
template <typename Item, typename Function, typename Call, typename... Arguments>
void for_each(Function function, Call call, Arguments... arguments) {
  Visit<Item, Function> visit{std::move(function), nullptr};
  check(call(arguments..., visit));
  visit.rethrow();
}

inline Filter to_filter(std::function<bool(cudaStream_t)> filter) {
  using Function = decltype(filter);
  return {new Function(std::move(filter)),
          [](void* state) noexcept { delete static_cast<Function*>(state); },
          [](void* state, uint64_t stream) noexcept {
            try {
              return (*static_cast<Function*>(state))(reinterpret_cast<cudaStream_t>(stream));
            } catch (...) {
              // It fails only when CUDA does, and then so does the work that wants the block.
              return false;
            }
          }};
}

}  // namespace vramsim
