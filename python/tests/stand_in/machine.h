// The state of the made-up GPUs, which the runtime's and the driver's calls share.
//
// Addresses lead nowhere, and kernels and copies do nothing. Work finishes at once, except that
// `torch.cuda._sleep` keeps its stream busy until the host waits for something.
//
// STAND_IN_DEVICES and STAND_IN_BYTES set the number of GPUs and the size of each. With
// STAND_IN_PEERS=1 they can reach each other.

#pragma once

#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

using Handle = uint64_t;

// The runtime and the driver give these errors the same numbers.
enum Status : int {
  kOk = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNoDevice = 100,
  kInvalidDevice = 101,
  kNoContext = 201,
  kInvalidHandle = 400,
  kNotReady = 600,
  kNotPermitted = 800,
  kNotSupported = 801,
  kCaptureForbids = 900,
};

constexpr uint64_t kPageBytes = 2 << 20;
constexpr uint64_t kContextBytes = 64 << 20;
constexpr Handle kFirstContext = 0xc000;
constexpr int kCudaVersion = 13000;
constexpr char kName[] = "Stand-in GPU";

inline uint64_t setting(const char* name, uint64_t otherwise) {
  const char* text = std::getenv(name);
  return text ? std::strtoull(text, nullptr, 10) : otherwise;
}

inline int installed_devices() { return setting("STAND_IN_DEVICES", 1); }

inline int visible_devices() {
  const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
  if (!list) return installed_devices();
  const int named = *list ? 1 + std::count(list, list + std::strlen(list), ',') : 0;
  return std::min(named, installed_devices());
}

struct Gpu {
  bool has_context = false;
  uint64_t used_bytes = 0;
};

struct Memory {
  int device;
  uint64_t size_bytes;
  // Physical memory lives while its handle or any mapping does.
  int holders = 1;
  // The same in each process that has this memory, and far from any other's.
  uint64_t identity = 0;
  bool is_shareable = false, is_rdma_capable = false;
};

// CUmemAccessDesc.
struct Access {
  int location_kind, device, flags;
};

// How far a stream has come, and what an event remembers of that.
struct Progress {
  Handle capture = 0;
  // The work is unfinished while this equals `Machine::waits`.
  uint64_t busy_during = 0;
};

struct Stream {
  int device = 0;
  Progress progress;
};

// The thread's current context, or 0.
inline thread_local Handle current_context = 0;
inline int current_device() { return current_context ? current_context - kFirstContext : 0; }

template <typename T, typename U>
Status give(T* result, U value) {
  if (result) *result = (T)value;
  return kOk;
}

struct Machine {
  std::mutex mutex;
  const uint64_t total_bytes = setting("STAND_IN_BYTES", uint64_t{8} << 30);
  std::vector<Gpu> gpus = std::vector<Gpu>(visible_devices());
  // By address for plain allocations, and by handle for physical memory.
  std::map<Handle, Memory> memory;
  std::map<uint64_t, Handle> mappings;
  // For each mapping, a bit for each device that may use it.
  std::map<uint64_t, uint32_t> users;
  std::map<Handle, Stream> streams;
  std::map<Handle, Progress> events;
  uint64_t waits = 1, made_bytes = 0;
  Handle last_handle = 0x10000;
  uint64_t lowest_address = 0x7000'0000'0000;

  Handle new_handle() { return last_handle += 0x10; }
  static uint64_t in_pages(uint64_t bytes) { return (bytes + kPageBytes - 1) & -kPageBytes; }
  uint64_t new_addresses(uint64_t size_bytes) { return lowest_address -= in_pages(size_bytes); }
  bool has(int device) const { return device >= 0 && device < (int)gpus.size(); }

  Status create_context(int device) {
    if (!has(device)) return gpus.empty() ? kNoDevice : kInvalidDevice;
    if (!gpus[device].has_context) gpus[device] = {true, kContextBytes};
    return kOk;
  }

  Status set_device(int device) {
    if (Status error = create_context(device)) return error;
    return give(&current_context, kFirstContext + device);
  }

  Status memory_info(size_t* free_bytes, size_t* size_bytes) {
    *size_bytes = total_bytes;
    return give(free_bytes, total_bytes - gpus[current_device()].used_bytes);
  }

  Status take(Handle* key, int device, uint64_t size_bytes, bool is_physical) {
    if (!has(device)) return kInvalidDevice;
    if (size_bytes > total_bytes - gpus[device].used_bytes) return kOutOfMemory;
    gpus[device].used_bytes += size_bytes;
    *key = is_physical ? new_handle() : new_addresses(size_bytes);
    memory[*key] = {device, size_bytes, 1, (uint64_t)getpid() << 42 | made_bytes};
    made_bytes += size_bytes;
    return kOk;
  }

  Status release(Handle key) {
    const auto found = memory.find(key);
    if (found == memory.end()) return kInvalidValue;
    if (--found->second.holders > 0) return kOk;
    gpus[found->second.device].used_bytes -= found->second.size_bytes;
    memory.erase(found);
    return kOk;
  }

  // The start of the mapping or plain allocation that holds an address, and its memory.
  std::pair<uint64_t, Memory> at(uint64_t address) {
    if (auto above = mappings.upper_bound(address); above != mappings.begin()) {
      const auto [start, physical] = *--above;
      if (address - start < memory[physical].size_bytes) return {start, memory[physical]};
    }
    auto above = memory.upper_bound(address);
    return above == memory.begin() ? std::pair<uint64_t, Memory>{} : std::pair<uint64_t, Memory>(*--above);
  }

  // A legacy handle holds the record of a plain allocation.
  Status export_plain(Memory* handle, uint64_t address) {
    if (!memory.count(address)) return kInvalidValue;
    std::memset((void*)handle, 0, 64);
    return give(handle, memory[address]);
  }

  Status import_plain(Handle* address, const Memory& theirs) {
    if (Status error = take(address, theirs.device, theirs.size_bytes, false)) return error;
    return give(&memory[*address].identity, theirs.identity);
  }

  Status map(uint64_t address, Handle physical) {
    if (!memory.count(physical) || !mappings.emplace(address, physical).second) return kInvalidValue;
    memory[physical].holders++;
    return give(&users[address], 0);
  }

  Status grant(uint64_t address, uint64_t size_bytes, const Access* access, size_t count) {
    for (auto it = users.lower_bound(address); it != users.lower_bound(address + size_bytes); ++it) {
      std::for_each(access, access + count, [&](Access one) { it->second |= 1u << one.device; });
    }
    return kOk;
  }

  Status unmap(uint64_t address, uint64_t size_bytes) {
    const auto first = mappings.find(address), end = mappings.lower_bound(address + size_bytes);
    if (first == mappings.end()) return kInvalidValue;
    std::for_each(first, end, [&](const auto& mapping) { release(mapping.second); });
    mappings.erase(first, end);
    return kOk;
  }

  Status create_stream(Handle* stream) {
    streams[*stream = new_handle()].device = current_device();
    return kOk;
  }

  Status create_event(Handle* event) { return events[*event = new_handle()] = {}, kOk; }
  Status destroy_event(Handle event) { return events.erase(event) ? kOk : kInvalidHandle; }

  Status record(Handle event, Handle stream) {
    if (!events.count(event)) return kInvalidHandle;
    return give(&events[event], streams[stream].progress);
  }

  Status record_everything(Handle event) {
    Progress all;
    for (const auto& [_, stream] : streams) {
      if (stream.progress.capture) return kCaptureForbids;
      all.busy_during = std::max(all.busy_during, stream.progress.busy_during);
    }
    return give(&events[event], all);
  }

  Status follow(Handle stream, Handle event) {
    if (!events.count(event)) return kInvalidHandle;
    Progress& progress = streams[stream].progress;
    if (events[event].capture) progress.capture = events[event].capture;
    return give(&progress.busy_during, std::max(progress.busy_during, events[event].busy_during));
  }

  Status query(const Progress& progress) const {
    if (progress.capture) return kCaptureForbids;
    return progress.busy_during == waits ? kNotReady : kOk;
  }

  Status wait(const Progress& progress) {
    if (progress.capture) return kCaptureForbids;
    return give(&waits, waits + 1);
  }

  Status wait_for_device() {
    for (const auto& [_, stream] : streams) {
      if (stream.progress.capture) return kCaptureForbids;
    }
    return wait({});
  }

  Status end_capture(Handle origin, Handle* graph) {
    const Handle capture = streams[origin].progress.capture;
    if (!capture) return kInvalidValue;
    for (auto& [_, stream] : streams) {
      if (stream.progress.capture == capture) stream.progress.capture = 0;
    }
    for (auto& [_, event] : events) {
      if (event.capture == capture) event.capture = 0;
    }
    return give(graph, capture);
  }

  // A capture has no nodes, and its id doubles as its graph.
  Status capture_info(Handle stream, int* status, Handle* id, Handle* graph, size_t* node_count) {
    const Handle capture = streams[stream].progress.capture;
    give(id, capture), give(graph, capture), give(node_count, 0);
    return give(status, capture != 0);
  }
};

// It is never destroyed, since calls arrive during exit.
inline Machine& the_machine() {
  static Machine* machine = new Machine;
  return *machine;
}

template <typename Call>
Status with_machine(Call call) {
  Machine& machine = the_machine();
  const std::lock_guard lock(machine.mutex);
  return call(machine);
}

// Defines a function that succeeds and does nothing, whatever its arguments.
#define NOTHING(name) \
  extern "C" Status name() { return kOk; }
