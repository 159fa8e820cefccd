// A device's random generator. Like CUDA's, its whole state is a seed and an offset.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <c10/util/hash.h>

#include "streams.h"

namespace simulated {

struct DeviceGenerator : c10::GeneratorImpl {
  struct State {
    uint64_t seed = c10::default_rng_seed_val, offset = 0;
  } state;

  explicit DeviceGenerator(c10::DeviceIndex device)
      : GeneratorImpl(c10::Device(c10::kCUDA, device), c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  void set_current_seed(uint64_t seed) override { state = {seed, 0}; }
  uint64_t current_seed() const override { return state.seed; }
  void set_offset(uint64_t offset) override { state.offset = offset; }
  uint64_t get_offset() const override { return state.offset; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state.seed;
  }

  void set_state(const c10::TensorImpl& bytes) override {
    TORCH_CHECK(bytes.is_cpu() && bytes.numel() == sizeof(State), "RNG state is wrong size");
    std::memcpy(&state, bytes.data(), sizeof(State));
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    at::TensorBase bytes = at::detail::empty_cpu({sizeof(State)}, c10::kByte);
    std::memcpy(bytes.mutable_data_ptr(), &state, sizeof(State));
    return bytes.getIntrusivePtr();
  }

  DeviceGenerator* clone_impl() const override {
    auto* twin = new DeviceGenerator(device().index());
    twin->state = state;
    return twin;
  }

  uint64_t seed_for_next_kernel() {
    state.offset += 4;
    return c10::twang_mix64(c10::twang_mix64(state.seed) + state.offset);
  }
};

inline auto& default_generators = *new std::array<at::Generator, MAX_DEVICES>();

// CPU kernels draw from the CPU's generator. For the life of this object, that one stands in for `generator`.
class DrawingFrom {
 public:
  explicit DrawingFrom(const at::Generator& generator) : saved_(cpu_.get_state()) {
    TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
    cpu_.set_current_seed(generator.get<DeviceGenerator>()->seed_for_next_kernel());
  }

  ~DrawingFrom() { cpu_.set_state(saved_); }

 private:
  at::Generator cpu_ = at::detail::getDefaultCPUGenerator();
  at::Tensor saved_;
};

}  // namespace simulated
