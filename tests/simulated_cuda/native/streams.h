// Streams and events, as vector clocks: which launches is each stream, and the host, known to come after?
#pragma once

#include <c10/core/Stream.h>

#include <array>
#include <chrono>
#include <mutex>

namespace simulated {

constexpr int MAX_DEVICES = 8;
// The default stream, and a pool that is handed out in turn, as torch's is.
constexpr int STREAMS_PER_DEVICE = 33;
constexpr int MAX_STREAMS = MAX_DEVICES * STREAMS_PER_DEVICE;

using Time = std::chrono::steady_clock::time_point;

// Guards all of the simulation's shared state. Never held while a kernel runs or a tensor is freed.
inline std::mutex mutex;

// One kernel, copy or collective: the `number`th on its stream.
struct Launch {
  int stream;
  uint32_t number;
};

struct Clock {
  std::array<uint32_t, MAX_STREAMS> launches{};
  // Kernels take no time, except `torch.cuda._sleep`.
  Time busy_until{};

  void merge(const Clock& other) {
    for (int stream = 0; stream < MAX_STREAMS; stream++) {
      launches[stream] = std::max(launches[stream], other.launches[stream]);
    }
    busy_until = std::max(busy_until, other.busy_until);
  }

  bool is_after(Launch launch) const { return launches[launch.stream] >= launch.number; }
};

inline std::array<Clock, MAX_STREAMS> stream_clocks;
inline Clock host_clock;

inline thread_local c10::DeviceIndex current_device = 0;
inline thread_local std::array<c10::StreamId, MAX_DEVICES> current_stream_ids{};

inline int stream_number(c10::DeviceIndex device, c10::StreamId id) { return device * STREAMS_PER_DEVICE + id; }
inline int stream_number(const c10::Stream& stream) { return stream_number(stream.device_index(), stream.id()); }
inline int current_stream(c10::DeviceIndex device) { return stream_number(device, current_stream_ids[device]); }

inline std::string stream_name(int stream) {
  return c10::str("stream ", stream % STREAMS_PER_DEVICE, " of cuda:", stream / STREAMS_PER_DEVICE);
}

inline Clock clock_of(int stream) {
  std::lock_guard lock(mutex);
  return stream_clocks[stream];
}

inline void make_stream_wait(int stream, const Clock& until) {
  std::lock_guard lock(mutex);
  stream_clocks[stream].merge(until);
}

inline Launch launch_on(int stream) {
  std::lock_guard lock(mutex);
  // What the host has seen finish is finished for every stream.
  stream_clocks[stream].merge(host_clock);
  return {stream, ++stream_clocks[stream].launches[stream]};
}

inline void keep_busy(int stream, std::chrono::nanoseconds duration) {
  std::lock_guard lock(mutex);
  Time& busy_until = stream_clocks[stream].busy_until;
  busy_until = std::max(busy_until, std::chrono::steady_clock::now()) + duration;
}

}  // namespace simulated
