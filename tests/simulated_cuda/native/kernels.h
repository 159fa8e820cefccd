// The CUDA kernel of every operator: check CUDA's rules, then run the CPU's kernel on the same memory.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <set>

#include "generator.h"
#include "host.h"
#include "host_views.h"

namespace simulated {

using Names = std::set<std::string>;

// Besides the views: their CPU kernels only look at or change a tensor's description, on any device.
inline const Names METADATA_OPS = {
    "aten::set_", "aten::resize_", "aten::is_set_to", "aten::sparse_dim", "aten::dense_dim", "aten::_dimI",
    "aten::_dimV", "aten::_nnz", "aten::is_coalesced", "aten::_coalesced_", "aten::_sparse_coo_tensor_with_dims",
    "aten::_sparse_coo_tensor_with_dims_and_tensors", "aten::copy_sparse_to_sparse_"};
inline const Names ALLOCATING_OPS = {"aten::empty", "aten::empty_strided"};
// Their result, or its size, depends on values, so the host has to wait for those.
inline const Names WAITING_OPS = {
    "aten::_local_scalar_dense", "aten::equal", "aten::nonzero", "aten::masked_select", "aten::bincount",
    "aten::_unique", "aten::_unique2", "aten::unique_dim", "aten::unique_consecutive", "aten::_coalesce",
    "aten::repeat_interleave"};
// They take host tensors as indices, which they copy, and masks, which they count.
inline const Names INDEXING_OPS = {"aten::index", "aten::_index_put_impl_"};

inline bool is_written(const c10::Argument& argument) { return argument.alias_info() && argument.alias_info()->isWrite(); }

inline bool is_view_op(const c10::FunctionSchema& schema) {
  return !schema.returns().empty() && schema.returns()[0].alias_info() && !is_written(schema.returns()[0]);
}

struct Operand {
  at::Tensor tensor;
  size_t position;
  bool is_written;
};

inline std::vector<Operand> operands_of(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
  std::vector<Operand> operands;
  for (size_t position = 0; position < arguments.size(); position++) {
    map_tensors(arguments[position], [&](const at::Tensor& tensor) {
      return operands.emplace_back(Operand{tensor, position, is_written(schema.arguments()[position])}).tensor;
    });
  }
  return operands;
}

inline void run_cpu_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  // Its own calls of other operators are not for autograd, autocast or a dispatch mode to see.
  c10::impl::ExcludeDispatchKeyGuard guard(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::autocast_dispatch_keyset | c10::python_ks);
  bool is_sparse = keys.has_any(c10::DispatchKeySet(c10::DispatchKey::Sparse));
  op.redispatchBoxed(c10::DispatchKeySet(is_sparse ? c10::DispatchKey::SparseCPU : c10::DispatchKey::CPU), stack);
}

inline c10::DeviceIndex device_of(const std::vector<Operand>& operands, c10::ArrayRef<c10::IValue> arguments) {
  for (const c10::IValue& argument : arguments) {
    if (argument.isDevice() && argument.toDevice().has_index()) return argument.toDevice().index();
  }
  for (const Operand& operand : operands) {
    if (operand.tensor.is_cuda()) return operand.tensor.device().index();
  }
  return current_device;
}

inline void check_same_device(const std::string& name, const std::vector<Operand>& operands, c10::Device device) {
  for (const auto& [tensor, position, is_written] : operands) {
    bool is_number = tensor.dim() == 0 && !is_written;
    bool may_be_on_host = is_number || (position == 1 && INDEXING_OPS.contains(name));
    TORCH_CHECK(tensor.device() == device || (tensor.is_cpu() && may_be_on_host),
                "Expected all tensors to be on the same device, but found ", device, " and ", tensor.device(), " in ", name);
  }
}

inline bool makes_host_wait(const std::string& name, const std::vector<Operand>& operands) {
  auto is_slow_index = [](const Operand& operand) {
    return operand.position == 1 && (operand.tensor.is_cpu() || operand.tensor.scalar_type() == c10::kBool);
  };
  return WAITING_OPS.contains(name) || (INDEXING_OPS.contains(name) && std::ranges::any_of(operands, is_slow_index));
}

inline void run_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string& name = schema.name();
  const size_t first = stack->size() - schema.arguments().size();
  const auto arguments = c10::ArrayRef<c10::IValue>(*stack).slice(first);
  const std::vector<Operand> operands = operands_of(schema, arguments);
  const c10::Device device(c10::kCUDA, device_of(operands, arguments));
  c10::DeviceGuard guard(device);
  if (is_view_op(schema) || METADATA_OPS.contains(name)) return run_cpu_kernel(op, keys, stack);

  check_same_device(name, operands, device);
  const Launch launch = launch_on(current_stream(device.index()));
  for (const Operand& operand : operands) {
    if (operand.tensor.is_cuda()) check_access(operand.tensor, launch, operand.is_written, name);
  }
  if (makes_host_wait(name, operands)) host_waits(clock_of(launch.stream), name);

  HostViews views;
  at::Generator generator = default_generators[device.index()];
  for (auto argument = stack->begin() + first; argument != stack->end(); argument++) {
    if (argument->isGenerator()) generator = std::exchange(*argument, c10::IValue()).toGenerator();
    if (argument->isDevice()) *argument = c10::Device(c10::kCPU);
    *argument = map_tensors(*argument, [&](const at::Tensor& tensor) { return views.view_of(tensor); });
  }
  std::optional<DrawingFrom> drawing;
  if (op.hasTag(at::Tag::nondeterministic_seeded)) drawing.emplace(generator);
  run_cpu_kernel(op, keys, stack);

  for (const Operand& operand : operands) {
    if (operand.is_written) views.write_back(operand.tensor);
  }
  for (auto result = stack->begin() + first; result != stack->end(); result++) {
    *result = map_tensors(*result, [&](const at::Tensor& on_host) {
      at::Tensor tensor = views.to_device(on_host, device.index());
      if (!ALLOCATING_OPS.contains(name)) check_access(tensor, launch, true, name);
      return tensor;
    });
  }
}

// `copy_(to, from, non_blocking)`, which is the one operator that may cross devices.
inline void run_copy(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const size_t first = stack->size() - 3;
  const at::Tensor to = (*stack)[first].toTensor(), from = (*stack)[first + 1].toTensor();
  const bool non_blocking = (*stack)[first + 2].toBool();
  const int stream = current_stream((from.is_cuda() ? from : to).device().index());
  // Between two devices, torch makes each one's current stream wait for the other's.
  const int receiver = to.is_cuda() ? current_stream(to.device().index()) : stream;
  make_stream_wait(stream, clock_of(receiver));
  const Launch launch = launch_on(stream);
  make_stream_wait(receiver, clock_of(stream));
  if (from.is_cuda()) check_access(from, launch, false, "aten::copy_");
  if (to.is_cuda()) check_access(to, launch, true, "aten::copy_");

  // A download into pageable memory blocks whatever was asked for.
  const bool is_async_download =
      to.is_cpu() && non_blocking && to.is_non_overlapping_and_dense() && is_pinned(to.data_ptr());
  const bool blocks = to.is_cpu() ? !is_async_download : from.is_cpu() && !non_blocking;
  if (blocks && to.numel()) host_waits(clock_of(stream), to.is_cpu() ? "a copy to the host" : "a blocking copy from the host");
  if (from.is_cpu()) deliver_downloads(clock_of(stream), &from.storage());

  HostViews views;
  (*stack)[first] = views.view_of(to);
  (*stack)[first + 1] = views.view_of(from);
  run_cpu_kernel(op, keys, stack);
  if (is_async_download) withhold_download(to, launch);
  stack->back() = to;
}

inline void run_record_stream(const c10::OperatorHandle&, c10::Stack* stack) {
  const c10::Stream stream = torch::jit::pop(*stack).toStream();
  record_stream(torch::jit::pop(*stack).toTensor().storage().data_ptr(), stream);
}

// A collective: check NCCL's rules, and give gloo host tensors. `keys` still lead to the group's CUDA back end.
inline void run_collective(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const size_t first = stack->size() - schema.arguments().size();
  if (keys.has_backend(c10::BackendComponent::CUDABit)) {
    const c10::Device device(c10::kCUDA, current_device);
    const Launch launch = launch_on(current_stream(current_device));
    for (const auto& [tensor, position, _] : operands_of(schema, c10::ArrayRef<c10::IValue>(*stack).slice(first))) {
      TORCH_CHECK(tensor.device() == device, "Tensor found on device ", tensor.device(), " but backend constrained to ", device);
      TORCH_CHECK(!tensor.is_sparse(), "Tensors must be CUDA and dense");
      TORCH_CHECK(tensor.is_non_overlapping_and_dense(), "Tensors must be non-overlapping and dense");
      TORCH_CHECK(tensor.scalar_type() != c10::kShort, "Input tensor data type is not supported for NCCL process group");
      // c10d's schemas do not say what is written. The output comes first.
      check_access(tensor, launch, position == 0 && schema.name() != "c10d::send", schema.name());
    }
    HostViews views;
    for (auto argument = stack->begin() + first; argument != stack->end(); argument++) {
      *argument = map_tensors(*argument, [&](const at::Tensor& tensor) { return views.view_of(tensor); });
    }
  }
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect), stack);
}

inline void register_kernels() {
  using c10::DispatchKey, c10::KernelFunction;
  // Their one kernel for all devices chooses among cuDNN and others that a CPU build lacks.
  const Names device_specific = {"aten::convolution", "aten::convolution_backward"};
  auto& dispatcher = c10::Dispatcher::singleton();
  // Dropping a registration would undo it.
  auto& registrations = *new std::vector<c10::RegistrationHandleRAII>();

  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op) continue;
    auto add = [&](DispatchKey key, KernelFunction kernel) {
      if (op->hasKernelForDispatchKey(key)) return;
      registrations.push_back(dispatcher.registerImpl(name, key, std::move(kernel), {}, {}, "simulated CUDA"));
    };
    const bool has_cpu_kernel = op->hasKernelForDispatchKey(DispatchKey::CPU);
    if (name.name.starts_with("c10d::")) {
      if (has_cpu_kernel) add(DispatchKey::BackendSelect, KernelFunction::makeFromBoxedFunction<run_collective>());
    } else if (name == c10::OperatorName("aten::copy_", "")) {
      add(DispatchKey::CUDA, KernelFunction::makeFromBoxedFunction<run_copy>());
      add(DispatchKey::SparseCUDA, KernelFunction::makeFromBoxedFunction<run_cpu_kernel>());
    } else if (name.name == "aten::record_stream") {
      add(DispatchKey::CUDA, KernelFunction::makeFromBoxedFunction<run_record_stream>());
    } else {
      const auto kernel = KernelFunction::makeFromBoxedFunction<run_kernel>();
      if (has_cpu_kernel || device_specific.contains(name.name)) add(DispatchKey::CUDA, kernel);
      if (op->hasKernelForDispatchKey(DispatchKey::SparseCPU)) add(DispatchKey::SparseCUDA, kernel);
    }
  }
}

}  // namespace simulated
