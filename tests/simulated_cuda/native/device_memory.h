// Device memory. It is host memory that remembers its accesses, so that two unordered ones raise an error.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>

#include <map>

#include "streams.h"

namespace simulated {

struct Access {
  size_t begin, end;
  Launch launch;
  bool writes;
  std::string op;

  bool conflicts_with(const Access& other) const {
    return (writes || other.writes) && begin < other.end && other.begin < end;
  }

  // Whatever would race with `older` also races with this one.
  bool supersedes(const Access& older) const {
    bool covers = begin <= older.begin && older.end <= end;
    return covers && (writes || (!older.writes && launch.stream == older.launch.stream));
  }

  std::string describe() const { return c10::str(op, writes ? " writes" : " reads", " on ", stream_name(launch.stream)); }
};

struct Block {
  c10::DataPtr memory;
  size_t size;
  // The stream that was current when it was allocated.
  int stream;
  std::vector<Access> accesses;
  std::vector<int> recorded_streams;
};

struct Usage {
  int64_t current = 0, peak = 0;

  void add(int64_t bytes) { peak = std::max(peak, current += bytes); }
};

inline std::array<Usage, MAX_DEVICES> device_usage;

// torch's allocator reuses a freed block on its own stream at once, though another stream may still be using it.
// So the next block of that stream and size inherits those accesses. Never destroyed: tensors outlive `main`.
inline auto& inherited_accesses = *new std::map<std::pair<int, size_t>, std::vector<Access>>();

inline void free_block(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  std::lock_guard lock(mutex);
  device_usage[block->stream / STREAMS_PER_DEVICE].add(-block->size);
  for (Access& access : block->accesses) {
    bool is_recorded = std::ranges::count(block->recorded_streams, access.launch.stream);
    if (!is_recorded && !stream_clocks[block->stream].is_after(access.launch)) {
      access.op += ", of a tensor since freed without record_stream,";
      inherited_accesses[{block->stream, block->size}].push_back(std::move(access));
    }
  }
}

inline c10::DataPtr as_device_memory(c10::DataPtr memory, size_t size, c10::DeviceIndex device) {
  auto* block = new Block{std::move(memory), size, current_stream(device)};
  std::lock_guard lock(mutex);
  device_usage[device].add(size);
  if (auto freed = inherited_accesses.extract({block->stream, size})) block->accesses = std::move(freed.mapped());
  return {block->memory.get(), block, free_block, c10::Device(c10::kCUDA, device)};
}

// As a float of any width, these bytes are NaN.
inline void poison(void* memory, size_t size) {
  if (size) std::memset(memory, 0xFF, size);
}

struct DeviceAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    c10::DataPtr memory = c10::GetCPUAllocator()->allocate(size);
    poison(memory.get(), size);
    return as_device_memory(std::move(memory), size, current_device);
  }

  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
};

inline DeviceAllocator& device_allocator = *new DeviceAllocator();

inline void record_stream(const c10::DataPtr& memory, const c10::Stream& stream) {
  std::lock_guard lock(mutex);
  if (auto* block = memory.cast_context<Block>(free_block)) block->recorded_streams.push_back(stream_number(stream));
}

inline void check_access(const at::Tensor& tensor, Launch launch, bool writes, const std::string& op) {
  if (tensor.is_sparse() || tensor.numel() == 0) return;
  int64_t last = tensor.storage_offset();
  for (int64_t dim = 0; dim < tensor.dim(); dim++) last += (tensor.size(dim) - 1) * tensor.stride(dim);
  Access access{tensor.storage_offset() * tensor.itemsize(), (last + 1) * tensor.itemsize(), launch, writes, op};
  TORCH_CHECK(access.end <= tensor.storage().nbytes(), "CUDA error: an illegal memory access was encountered in ", op);

  std::lock_guard lock(mutex);
  auto* block = tensor.storage().data_ptr().cast_context<Block>(free_block);
  if (block == nullptr) return;
  for (const Access& earlier : block->accesses) {
    TORCH_CHECK(!access.conflicts_with(earlier) || stream_clocks[launch.stream].is_after(earlier.launch),
                "Stream race on a tensor of shape ", tensor.sizes(), ": ", access.describe(),
                " without waiting for what ", earlier.describe());
  }
  std::erase_if(block->accesses, [&](const Access& earlier) { return access.supersedes(earlier); });
  block->accesses.push_back(std::move(access));
}

}  // namespace simulated
