// What libtorch asks of a CUDA build, and the functions that `bindings.py` calls.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <pthread.h>

#include "kernels.h"

namespace simulated {

// Like CUDA, it reads CUDA_VISIBLE_DEVICES for the last time when it is initialised.
std::optional<int> initialised_device_count;

int device_count() {
  if (initialised_device_count) return *initialised_device_count;
  const int present = std::min(std::atoi(std::getenv("SIMULATED_CUDA_DEVICES")), MAX_DEVICES);
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible == nullptr) return present;
  std::istringstream list(visible);
  int count = 0;
  for (int index; list >> index && 0 <= index && index < present; list.ignore()) count++;
  return count;
}

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count(); }
  c10::Device getDevice() const override { return {c10::kCUDA, current_device}; }

  void uncheckedSetDevice(c10::Device device) const noexcept override { current_device = index_of(device); }

  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() < device_count(), "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = getDevice();
    setDevice(device);
    return before;
  }

  c10::Stream getDefaultStream(c10::Device device) const override { return stream(device, 0); }
  c10::Stream getStream(c10::Device device) const override { return stream(device, current_stream_ids[index_of(device)]); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getNewStream(device, 0); }

  c10::Stream getNewStream(c10::Device device, int) const override {
    static std::atomic<int> handed_out = 0;
    return stream(device, 1 + handed_out++ % (STREAMS_PER_DEVICE - 1));
  }

  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(next.device(), std::exchange(current_stream_ids[next.device_index()], next.id()));
  }

  bool queryStream(const c10::Stream& stream) const override { return has_finished(clock_of(stream_number(stream))); }

  void synchronizeStream(const c10::Stream& stream) const override {
    host_waits(clock_of(stream_number(stream)), "Stream.synchronize");
  }

  void synchronizeDevice(c10::DeviceIndex device) const override {
    Clock all;
    for (int id = 0; id < STREAMS_PER_DEVICE; id++) all.merge(clock_of(stream_number(device, id)));
    host_waits(all, "torch.cuda.synchronize");
  }

  // An event is a copy of its stream's clock. One that was never recorded is null.
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    delete static_cast<Clock*>(std::exchange(*event, new Clock(clock_of(stream_number(stream)))));
  }

  void block(void* event, const c10::Stream& stream) const override {
    if (event) make_stream_wait(stream_number(stream), *static_cast<Clock*>(event));
  }

  void synchronizeEvent(void* event) const override {
    if (event) host_waits(*static_cast<Clock*>(event), "Event.synchronize");
  }

  bool queryEvent(void* event) const override { return !event || has_finished(*static_cast<Clock*>(event)); }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Clock*>(event); }

  // Autograd calls it for a gradient that crosses streams.
  void recordDataPtrOnStream(const c10::DataPtr& memory, const c10::Stream& stream) const override {
    record_stream(memory, stream);
  }

 private:
  static c10::DeviceIndex index_of(c10::Device device) { return device.has_index() ? device.index() : current_device; }

  static c10::Stream stream(c10::Device device, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, {c10::kCUDA, index_of(device)}, id);
  }
};

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

}  // namespace simulated

namespace at {

// libtorch looks it up by this name.
struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}

  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return hasCUDA(); }
  bool hasCUDA() const override { return simulated::device_count() > 0; }
  bool hasPrimaryContext(DeviceIndex) const override { return simulated::initialised_device_count.has_value(); }
  DeviceIndex deviceCount() const override { return simulated::device_count(); }
  int getNumGPUs() const override { return simulated::device_count(); }
  DeviceIndex current_device() const override { return simulated::current_device; }
  DeviceIndex getCurrentDevice() const override { return simulated::current_device; }
  Device getDeviceFromPtr(void*) const override { return {kCUDA, simulated::current_device}; }
  bool isPinnedPtr(const void* memory) const override { return simulated::is_pinned(memory); }
  Allocator* getCUDADeviceAllocator() const override { return &simulated::device_allocator; }

  Allocator* getPinnedMemoryAllocator() const override {
    static auto* allocator = new simulated::PinnedAllocator();
    return allocator;
  }

  const Generator& getDefaultGenerator(DeviceIndex device) const override {
    return simulated::default_generators[device < 0 ? simulated::current_device : device];
  }

  Generator getNewGenerator(DeviceIndex device) const override { return make_generator<simulated::DeviceGenerator>(device); }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

using namespace simulated;

extern "C" {

void simulated_install() {
  register_kernels();
  c10::SetAllocator(c10::kCUDA, &device_allocator);
  // A loader's worker is forked while other threads may hold the mutex.
  pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
}

void simulated_init() { initialised_device_count = device_count(); }
int simulated_device_count() { return device_count(); }
int simulated_get_device() { return current_device; }
void simulated_set_device(int device) { current_device = device; }
void simulated_set_sync_debug_mode(int mode) { sync_debug_mode = mode; }
int simulated_get_sync_debug_mode() { return sync_debug_mode; }
void simulated_sleep(int64_t nanoseconds) { keep_busy(current_stream(current_device), std::chrono::nanoseconds(nanoseconds)); }
void simulated_pin(void* memory, size_t size) { pin(memory, size); }
void simulated_unpin(void* memory) { unpin(memory); }

// For a negative device, of the pinned allocator.
Usage* simulated_usage(int device) { return device < 0 ? &pinned_usage : &device_usage[device]; }

void simulated_set_default_generator(c10::GeneratorImpl* generator) {
  auto reference = c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator);
  default_generators[generator->device().index()] = at::Generator(std::move(reference));
}

void simulated_resize_storage(c10::StorageImpl* storage, size_t size) {
  c10::DeviceGuard guard(storage->device());
  c10::DataPtr memory = device_allocator.allocate(size);
  if (size_t kept = std::min(size, storage->nbytes())) std::memcpy(memory.get(), storage->data(), kept);
  storage->set_data_ptr_noswap(std::move(memory));
  storage->set_nbytes(size);
}
}
