// The stand-in's kernels and device guard. Kernels written in Python would make a lesson several times slower.
//
// A tensor on the device has a twin on the CPU, over the same bytes. A kernel runs the CPU's on its arguments' twins.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/FakeGuardImpl.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

using at::Tensor;
using c10::DeviceType;
using c10::DispatchKey;
using c10::IValue;

namespace {

const c10::Device CPU(DeviceType::CPU), DEVICE(DeviceType::PrivateUse1, 0);
c10::GeneratorImpl* generator;
std::string lacking;  // names of operations and dtypes, each between spaces

// torch lets Python supply a guard, but then aborts whenever a Python exception passes through a backward pass.
c10::impl::FakeGuardImpl<DeviceType::PrivateUse1> guard(DeviceType::PrivateUse1);
c10::impl::DeviceGuardImplRegistrar registrar(DeviceType::PrivateUse1, &guard);

bool lacks(const std::string& name) {
  return !lacking.empty() && lacking.find(" " + name + " ") != std::string::npos;
}

void release(void* storage) {
  delete static_cast<c10::Storage*>(storage);
}

// Returns a storage for the same bytes on the other side. It keeps the first one alive.
c10::Storage twin_of(const c10::Storage& storage) {
  auto* first = storage.data_ptr().cast_context<c10::Storage>(release);
  if (first && storage.device() == DEVICE) return *first;  // only the CPU's own storage can grow
  auto side = storage.device() == DEVICE ? CPU : DEVICE;
  c10::DataPtr bytes(storage.mutable_data(), new c10::Storage(storage), release, side);
  return c10::Storage(c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(bytes));
}

Tensor twin_of(const Tensor& tensor) {
  auto key = tensor.is_cpu() ? DispatchKey::PrivateUse1 : DispatchKey::CPU;
  Tensor twin(c10::make_intrusive<c10::TensorImpl>(twin_of(tensor.storage()), key, tensor.dtype()));
  twin.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  twin._set_conj(tensor.is_conj());
  twin._set_neg(tensor.is_neg());
  return twin;
}

// Applies a function to a tensor, or to each tensor of a list.
IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& function) {
  if (value.isTensor()) return value.toTensor().defined() ? function(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const IValue& item : value.toListRef()) mapped.push_back(map_tensors(item, function));
  return mapped;
}

void swap_generators() {
  auto* cpus = at::detail::getDefaultCPUGenerator().unsafeGetGeneratorImpl();
  auto state = cpus->get_state();
  cpus->set_state(*generator->get_state());
  generator->set_state(*state);
}

void run_as_it_is(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
}

void run_on_twins(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const auto name = schema.name().substr(strlen("aten::"));
  TORCH_CHECK_NOT_IMPLEMENTED(!lacks(name), "the stand-in device doesn't implement ", name);

  std::vector<std::pair<Tensor, Tensor>> written;  // each twin, with its argument
  auto value = stack->end() - schema.arguments().size();
  for (const auto& argument : schema.arguments()) {
    TORCH_CHECK(!value->isGenerator(), "Expected a 'standin' device type for generator but found 'cpu'");
    const bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
    *value = value->isDevice() ? CPU : map_tensors(*value, [&](const Tensor& tensor) {
      const bool is_scalar = tensor.dim() == 0 && !is_written;
      const bool is_index = argument.name() == "indices" && name.find("index") != std::string::npos;
      TORCH_CHECK(
          !tensor.is_cpu() || is_scalar || is_index || name == "copy_",
          "Expected all tensors to be on the same device, but ", name, " got `", argument.name(),
          "` on the cpu, and others on ", DEVICE);
      Tensor twin = tensor.is_cpu() ? tensor : twin_of(tensor);
      if (is_written) written.emplace_back(twin, tensor);
      return twin;
    });
    ++value;
  }

  {
    c10::impl::ExcludeDispatchKeyGuard without_autocast(DispatchKey::AutocastCPU);
    const bool is_random = op.hasTag(at::Tag::nondeterministic_seeded);
    if (is_random) swap_generators();
    auto swap_back = c10::make_scope_exit([&] { if (is_random) swap_generators(); });
    run_as_it_is(op, stack);
  }

  for (auto& [twin, tensor] : written) {
    if (tensor.sizes() == twin.sizes() && tensor.strides() == twin.strides()) continue;
    tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(twin_of(twin.storage()));  // it was resized
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(twin.sizes(), twin.strides(), twin.storage_offset());
  }
  for (value = stack->end() - schema.returns().size(); value != stack->end(); ++value) {
    *value = map_tensors(*value, [&](const Tensor& result) {
      for (auto& [twin, tensor] : written) {
        if (twin.is_same(result)) return tensor;
      }
      const char* dtype = c10::toString(result.scalar_type());
      TORCH_CHECK_TYPE(!lacks(dtype), "the stand-in device doesn't support ", dtype);
      return twin_of(result);
    });
  }
}

}  // namespace

extern "C" {

void register_kernel(const char* name, bool touches_numbers) {
  static auto* library = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::PrivateUse1, __FILE__, __LINE__);
  using torch::CppFunction;
  if (touches_numbers) library->impl(name, CppFunction::makeFromBoxedFunction<run_on_twins>());
  else library->impl(name, CppFunction::makeFromBoxedFunction<run_as_it_is>());
}

void set_generator(c10::GeneratorImpl* given) {
  generator = given;
}

void set_lacking(const char* names) {
  lacking = names;
}

}
