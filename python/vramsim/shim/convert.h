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

inline DeviceStats to_stats(const Stats& ours) {
  const auto one = [](c10::CachingAllocator::Stat& to, const Counter& from) {
    to.current = from.current, to.peak = from.peak;
    to.allocated = from.allocated, to.freed = from.freed;
  };
  const auto all = [&](c10::CachingAllocator::StatArray& to, const Counter(&from)[3]) {
    for (size_t part = 0; part < 3; ++part) one(to[part], from[part]);
  };
  DeviceStats stats;
  all(stats.allocation, ours.allocation);
  all(stats.segment, ours.segment);
  all(stats.active, ours.active);
  all(stats.inactive_split, ours.inactive_split);
  all(stats.allocated_bytes, ours.allocated_bytes);
  all(stats.reserved_bytes, ours.reserved_bytes);
  all(stats.active_bytes, ours.active_bytes);
  all(stats.inactive_split_bytes, ours.inactive_split_bytes);
  all(stats.requested_bytes, ours.requested_bytes);
  one(stats.oversize_allocations, ours.oversize_allocations);
  one(stats.oversize_segments, ours.oversize_segments);
  stats.num_alloc_retries = ours.num_alloc_retries;
  stats.num_ooms = ours.num_ooms;
  stats.num_sync_all_streams = ours.num_sync_all_streams;
  stats.num_device_alloc = ours.num_device_alloc;
  stats.num_device_free = ours.num_device_free;
  stats.max_split_size = ours.max_split_size;
  return stats;
}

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
