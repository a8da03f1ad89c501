// The allocator's records as PyTorch's, and back.
#pragma once

#include "boundary.h"

namespace vramsim {

using c10::CachingDeviceAllocator::DeviceStats;
using c10::cuda::MempoolId_t;

inline uint64_t to_address(const void* pointer) { return reinterpret_cast<uint64_t>(pointer); }
inline void* to_pointer(uint64_t address) { return reinterpret_cast<void*>(address); }
inline cudaStream_t to_handle(uint64_t stream) { return reinterpret_cast<cudaStream_t>(stream); }

inline Pool to_pool(MempoolId_t id) { return {id.first, id.second}; }
inline MempoolId_t to_id(Pool pool) { return {pool.first, pool.second}; }

inline Stream to_stream(const c10::cuda::CUDAStream& stream) {
  // The default stream needs no lookup, and only an external stream has its handle as its id.
  const uint64_t handle = stream.id() == 0 ? 0 : to_address(stream.stream());
  const auto device = static_cast<uint32_t>(stream.device_index());
  return {handle, device, handle == static_cast<uint64_t>(stream.id())};
}

inline void put(c10::CachingAllocator::Stat& to, const Counter& from) {
  to.current = from.current, to.peak = from.peak;
  to.allocated = from.allocated, to.freed = from.freed;
}

inline void put(c10::CachingAllocator::StatArray& to, const Counter (&from)[3]) {
  for (size_t part = 0; part < 3; ++part) put(to[part], from[part]);
}

inline DeviceStats to_stats(const Stats& ours) {
  DeviceStats stats;
  put(stats.allocation, ours.allocation);
  put(stats.segment, ours.segment);
  put(stats.active, ours.active);
  put(stats.inactive_split, ours.inactive_split);
  put(stats.allocated_bytes, ours.allocated_bytes);
  put(stats.reserved_bytes, ours.reserved_bytes);
  put(stats.active_bytes, ours.active_bytes);
  put(stats.inactive_split_bytes, ours.inactive_split_bytes);
  put(stats.requested_bytes, ours.requested_bytes);
  put(stats.oversize_allocations, ours.oversize_allocations);
  put(stats.oversize_segments, ours.oversize_segments);
  stats.num_alloc_retries = ours.num_alloc_retries;
  stats.num_ooms = ours.num_ooms;
  stats.num_sync_all_streams = ours.num_sync_all_streams;
  stats.num_device_alloc = ours.num_device_alloc;
  stats.num_device_free = ours.num_device_free;
#if TORCH_MINOR >= 12
  stats.num_oom_rejections = ours.num_oom_rejections;
#endif
  stats.max_split_size = ours.max_split_size;
  return stats;
}

// NCCL registers a pool's segments in this order. Older releases have no such field.
template <typename Info>
auto put_serial(Info& segment, int32_t serial) -> decltype(void(segment.registration_counter)) {
  segment.registration_counter = serial;
}
inline void put_serial(theirs::SegmentInfo&, int64_t) {}

// `stack_at` gives the stack of the block in use at an address.
template <typename StackAt>
theirs::SegmentInfo to_segment(c10::DeviceIndex device, const Segment& ours, StackAt stack_at) {
  theirs::SegmentInfo segment;
  segment.device = device;
  segment.address = ours.address;
  segment.total_size = ours.size_bytes;
  segment.stream = to_handle(ours.stream);
  segment.is_large = ours.is_large;
  segment.is_expandable = ours.is_expandable;
  segment.owner_private_pool_id = to_id(ours.pool);
  put_serial(segment, static_cast<int32_t>(ours.serial & INT32_MAX));
  for (const Piece& piece : c10::ArrayRef<Piece>(ours.pieces, ours.piece_count)) {
    theirs::BlockInfo& block = segment.blocks.emplace_back();
    block.size = piece.size_bytes;
    block.requested_size = piece.requested_bytes;
    block.allocated = piece.is_allocated;
    block.active = piece.is_active;
    if (piece.is_allocated) segment.allocated_size += piece.size_bytes;
    if (piece.is_active) {
      segment.active_size += piece.size_bytes;
      segment.requested_size += piece.requested_bytes;
      block.context_when_allocated = stack_at(piece.address);
    }
  }
  return segment;
}

// The rest of the record is about pinned host memory, which stays PyTorch's.
inline void put_settings(const std::string& conf, theirs::AllocatorConfigInfo& record) {
  Settings ours{};
  check(vramsim_read_settings(&ours));
  record.last_allocator_settings = conf;
  record.max_split_size = ours.max_split_bytes;
  record.garbage_collection_threshold = ours.collection_threshold;
  record.expandable_segments = ours.expandable_segments;
  record.roundup_power2_divisions.assign(std::begin(ours.divisions), std::end(ours.divisions));
#if TORCH_MINOR >= 9
  record.graph_capture_record_stream_reuse = ours.reuse_during_capture;
#endif
}

}  // namespace vramsim
