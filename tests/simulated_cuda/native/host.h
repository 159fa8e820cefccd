// The host's side: pinned memory, copies that have yet to arrive in it, and waiting for a device.
#pragma once

#include <atomic>
#include <bit>
#include <thread>

#include "device_memory.h"

namespace simulated {

// From the start of each pinned range to its size.
inline auto& pinned_ranges = *new std::map<const char*, size_t>();
// Of torch's pinned allocator, which rounds each request up to a power of two.
inline Usage pinned_usage;

inline void pin(const void* memory, size_t size) {
  std::lock_guard lock(mutex);
  pinned_ranges[static_cast<const char*>(memory)] = size;
}

inline size_t unpin(const void* memory) {
  std::lock_guard lock(mutex);
  auto range = pinned_ranges.extract(static_cast<const char*>(memory));
  return range ? range.mapped() : 0;
}

inline bool is_pinned(const void* memory) {
  std::lock_guard lock(mutex);
  auto range = pinned_ranges.upper_bound(static_cast<const char*>(memory));
  if (range == pinned_ranges.begin()) return false;
  --range;
  return memory < range->first + range->second;
}

struct PinnedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    size = std::bit_ceil(size);
    void* memory = c10::GetCPUAllocator()->raw_allocate(size);
    pin(memory, size);
    std::lock_guard lock(mutex);
    pinned_usage.add(size);
    return {memory, memory, release, c10::kCPU};
  }

  static void release(void* memory) {
    size_t size = unpin(memory);
    c10::GetCPUAllocator()->raw_deallocate(memory);
    std::lock_guard lock(mutex);
    pinned_usage.add(-size);
  }

  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
};

// A non-blocking copy to pinned memory. Its destination holds NaN until the host knows that it has ended.
struct Download {
  Launch launch;
  c10::Storage destination;
  char* start;
  std::vector<char> values;
};

inline auto& downloads = *new std::vector<Download>();

// `destination` already holds the values.
inline void withhold_download(const at::Tensor& destination, Launch launch) {
  char* start = static_cast<char*>(destination.data_ptr());
  Download download{launch, destination.storage(), start, {start, start + destination.nbytes()}};
  poison(start, destination.nbytes());
  std::lock_guard lock(mutex);
  downloads.push_back(std::move(download));
}

// With `into`, only those for that memory.
inline void deliver_downloads(const Clock& known, const c10::Storage* into = nullptr) {
  std::vector<Download> all;
  std::lock_guard lock(mutex);
  all.swap(downloads);
  for (Download& download : all) {
    if (known.is_after(download.launch) && (into == nullptr || into->is_alias_of(download.destination))) {
      std::ranges::copy(download.values, download.start);
    } else {
      downloads.push_back(std::move(download));
    }
  }
}

inline void host_learns(const Clock& finished) {
  deliver_downloads(finished);
  std::lock_guard lock(mutex);
  host_clock.merge(finished);
}

// What `query()` of a stream or an event answers.
inline bool has_finished(const Clock& clock) {
  if (std::chrono::steady_clock::now() < clock.busy_until) return false;
  host_learns(clock);
  return true;
}

// As in `torch.cuda.set_sync_debug_mode`.
enum SyncDebugMode { ALLOW, WARN, FORBID };
inline std::atomic<int> sync_debug_mode = ALLOW;

inline void host_waits(const Clock& until, const std::string& why) {
  TORCH_CHECK(sync_debug_mode != FORBID, "called a synchronizing CUDA operation: ", why);
  if (sync_debug_mode == WARN) TORCH_WARN("called a synchronizing CUDA operation: ", why);
  std::this_thread::sleep_until(until.busy_until);
  host_learns(until);
}

}  // namespace simulated
