// CPU tensors on the memory of device tensors, for CPU kernels and gloo to work on, and the way back.
#pragma once

#include <ATen/SparseTensorImpl.h>
#include <ATen/core/ivalue.h>
#include <c10/core/DeviceGuard.h>

#include "device_memory.h"

namespace simulated {

// Gives a copy of `value`, with `change` applied to each defined tensor in it.
inline c10::IValue map_tensors(const c10::IValue& value, const std::function<at::Tensor(const at::Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, map_tensors(list.get(i), change));
  return list;
}

inline void copy_geometry(const at::Tensor& to, const at::Tensor& from) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
  to._set_conj(from.is_conj());
  to._set_neg(from.is_neg());
}

inline at::Tensor tensor_on(c10::Storage storage, const at::Tensor& like) {
  c10::DispatchKeySet keys(storage.device().is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  copy_geometry(tensor, like);
  return tensor;
}

inline void set_sparse(const at::Tensor& to, const at::Tensor& like, const at::Tensor& indices, const at::Tensor& values) {
  auto* sparse = static_cast<at::SparseTensorImpl*>(to.unsafeGetTensorImpl());
  sparse->raw_resize_(like.sparse_dim(), like.dense_dim(), like.sizes());
  sparse->set_indices_and_values_unsafe(indices, values);
  sparse->set_coalesced(like.is_coalesced());
}

inline at::Tensor sparse_of(const at::Tensor& like, const at::Tensor& indices, const at::Tensor& values) {
  c10::DeviceGuard guard(values.device());
  c10::DispatchKeySet keys(values.is_cuda() ? c10::DispatchKey::SparseCUDA : c10::DispatchKey::SparseCPU);
  at::Tensor tensor = at::detail::make_tensor<at::SparseTensorImpl>(keys, like.dtype());
  set_sparse(tensor, like, indices, values);
  return tensor;
}

// Those of one operator call. Tensors that share memory on the device share it here too.
class HostViews {
 public:
  at::Tensor view_of(const at::Tensor& tensor) {
    if (!tensor.is_cuda()) return tensor;
    for (const auto& [original, view] : tensors_) {
      if (original.is_same(tensor)) return view;
    }
    at::Tensor view = tensor.is_sparse() ? sparse_of(tensor, view_of(tensor._indices()), view_of(tensor._values()))
                                         : tensor_on(view_of(tensor.storage()), tensor);
    return tensors_.emplace_back(tensor, view).second;
  }

  // After a kernel that has written to the view of `tensor`, and may have resized it.
  void write_back(const at::Tensor& tensor) {
    at::Tensor view = view_of(tensor);
    c10::DeviceIndex device = tensor.device().index();
    if (tensor.is_sparse()) {
      return set_sparse(tensor, view, to_device(view._indices(), device), to_device(view._values(), device));
    }
    if (view.storage().data() != tensor.storage().data()) {
      size_t size = view.storage().nbytes();
      tensor.storage().set_data_ptr_noswap(take_memory(view.storage(), device));
      tensor.storage().set_nbytes(size);
    }
    if (!view.is_same_size(tensor) || view.strides() != tensor.strides()) copy_geometry(tensor, view);
  }

  // A kernel's result: a device tensor on its memory.
  at::Tensor to_device(const at::Tensor& result, c10::DeviceIndex device) {
    for (const auto& [original, view] : tensors_) {
      if (view.is_same(result)) return original;
    }
    if (result.is_sparse()) {
      return sparse_of(result, to_device(result._indices(), device), to_device(result._values(), device));
    }
    for (const auto& [original, view] : storages_) {
      if (view.is_alias_of(result.storage())) return tensor_on(original, result);
    }
    c10::Storage storage({}, result.storage().nbytes(), take_memory(result.storage(), device), &device_allocator, true);
    return tensor_on(storages_.emplace_back(storage, result.storage()).first, result);
  }

 private:
  c10::Storage view_of(const c10::Storage& storage) {
    for (const auto& [original, view] : storages_) {
      if (original.is_alias_of(storage)) return view;
    }
    c10::Storage view({}, storage.nbytes(), borrow(storage), c10::GetCPUAllocator(), true);
    return storages_.emplace_back(storage, view).second;
  }

  // It keeps `storage` alive, since gloo may use the memory after the call.
  static c10::DataPtr borrow(const c10::Storage& storage) {
    auto release = [](void* owner) { delete static_cast<c10::Storage*>(owner); };
    return {storage.mutable_data(), new c10::Storage(storage), release, c10::kCPU};
  }

  static c10::DataPtr take_memory(const c10::Storage& storage, c10::DeviceIndex device) {
    c10::DataPtr unowned(storage.mutable_data(), c10::kCPU);
    return as_device_memory(storage.set_data_ptr(std::move(unowned)), storage.nbytes(), device);
  }

  std::vector<std::pair<at::Tensor, at::Tensor>> tensors_;
  std::vector<std::pair<c10::Storage, c10::Storage>> storages_;
};

}  // namespace simulated
