// A "cuda" device for the CPU build of torch: host memory behind torch's real CUDA dispatch key.
// Kernels run at once, in the calling thread. fake_cuda.py reads and sets `fake_state`.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <bit>
#include <map>
#include <set>

using namespace at;

enum Error { kHealthy, kEcc, kAssert };

// The same fields, in the same order, as `State` in fake_cuda.py, which explains them.
struct State {
  std::atomic<long> operations, syncs, allocated, peak, pinned, contexts, capacity, error, miscomputes;
};

static thread_local int current = 0;  // As in CUDA, a new thread starts on device 0.

extern "C" {
State fake_state;
int fake_get_device() { return current; }
void fake_set_device(int index) { current = index; }
}

static void check() {
  if (long error = fake_state.error) {
    const char* text = error == kEcc ? "uncorrectable ECC error encountered" : "device-side assert triggered";
    throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, error, std::string("CUDA error: ") + text);
  }
}

static void launch() {
  check();
  ++fake_state.operations;
}

// ---- Memory

template <bool is_pinned>
struct Memory : Allocator {
  // Never destroyed, since tensors are still freed while the process exits.
  static inline auto& lock = *new std::mutex;
  static inline auto& sizes = *new std::map<const char*, size_t>;
  static inline auto& total = is_pinned ? fake_state.pinned : fake_state.allocated;

  DataPtr allocate(size_t size) override {
    std::lock_guard<std::mutex> held(lock);
    if (is_pinned) {
      size = std::bit_ceil(size);  // As torch's allocator of pinned memory does.
    } else {
      TORCH_CHECK_WITH(OutOfMemoryError, !fake_state.capacity || total + long(size) <= fake_state.capacity,
                       "CUDA out of memory. Tried to allocate ", size, " bytes.");
      fake_state.contexts |= 1 << current;
      fake_state.peak = std::max<long>(fake_state.peak, total + size);
    }
    auto* data = static_cast<char*>(aligned_alloc(512, size / 512 * 512 + 512));
    memset(data, 0xff, size);  // NaN, so that reading unwritten memory shows.
    total += sizes[data] = size;
    return {data, data, release, is_pinned ? Device(kCPU) : Device(kCUDA, current)};
  }

  static void release(void* data) {
    std::lock_guard<std::mutex> held(lock);
    total -= sizes.extract(static_cast<char*>(data)).mapped();
    free(data);
  }

  static bool contains(const char* data) {
    std::lock_guard<std::mutex> held(lock);
    auto block = sizes.upper_bound(data);
    return block != sizes.begin() && (--block, data < block->first + block->second);
  }

  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};

static Memory<false> device_memory;
static Memory<true> pinned_memory;
REGISTER_ALLOCATOR(kCUDA, &device_memory)

// ---- What torch asks of a CUDA build

constexpr DeviceIndex kDevices = 8;

struct Guard : c10::impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  Device exchangeDevice(Device d) const override { return {kCUDA, DeviceIndex(std::exchange(current, d.index()))}; }
  Device getDevice() const override { return {kCUDA, DeviceIndex(current)}; }
  void setDevice(Device d) const override { current = d.index(); }
  void uncheckedSetDevice(Device d) const noexcept override { current = d.index(); }
  Stream getStream(Device d) const override { return Stream(Stream::DEFAULT, d); }
  Stream getDefaultStream(Device d) const override { return getStream(d); }
  Stream exchangeStream(Stream s) const override { return s; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard)

namespace at {
struct CUDAHooks : CUDAHooksInterface {  // torch looks for this name once, so load the library before `import torch`.
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return kDevices; }
  DeviceIndex getCurrentDevice() const override { return current; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* data) const override { return pinned_memory.contains(static_cast<const char*>(data)); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

// ---- Tensors

// A CPU tensor in the same memory.
static Tensor host(const Tensor& t) {
  if (!t.defined() || !t.is_cuda()) return t;
  auto options = TensorOptions().dtype(t.dtype());
  if (!t.numel()) return at::empty(t.sizes(), options);
  return from_blob(t.data_ptr(), t.sizes(), t.strides(), [t](void*) {}, options);
}

static Tensor empty_strided_on_device(IntArrayRef size, IntArrayRef stride, std::optional<ScalarType> type,
                                      std::optional<Layout>, std::optional<Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard on(device);
  return at::detail::empty_strided_generic(size, stride, &device_memory, DispatchKeySet(DispatchKey::CUDA),
                                           c10::dtype_or_default(type));
}

static Tensor empty_on_device(IntArrayRef size, std::optional<ScalarType> type, std::optional<Layout>,
                              std::optional<Device> device, std::optional<bool>, std::optional<MemoryFormat> format) {
  c10::OptionalDeviceGuard on(device);
  return at::detail::empty_generic(size, &device_memory, DispatchKeySet(DispatchKey::CUDA),
                                   c10::dtype_or_default(type), format);
}

static const Tensor& resize(const Tensor& t, IntArrayRef size, std::optional<MemoryFormat>) {
  if (t.sizes() == size) return t;
  t.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  if ((t.storage_offset() + t.numel()) * t.itemsize() > t.storage().nbytes()) {
    Tensor larger = empty_on_device({t.storage_offset() + t.numel()}, t.scalar_type(), {}, t.device(), {}, {});
    memcpy(larger.data_ptr(), t.storage().data(), t.storage().nbytes());
    t.unsafeGetTensorImpl()->set_storage_keep_dtype(larger.storage());
  }
  return t;
}

static Tensor upload(const Tensor& t, Device device) {
  if (!t.defined()) return t;
  Tensor result = empty_strided_on_device(t.sizes(), t.strides(), t.scalar_type(), {}, device, {});
  memcpy(result.data_ptr(), t.data_ptr(), result.storage().nbytes());
  return result;
}

static Tensor& set_storage(Tensor& t, Storage storage, int64_t offset, IntArrayRef size, IntArrayRef stride) {
  auto* impl = t.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  stride.empty() ? impl->set_sizes_contiguous(size) : impl->set_sizes_and_strides(size, stride);
  return t;
}

// ---- Kernels

static Tensor& copy_one(Tensor& to, const Tensor& from, bool non_blocking) {
  launch();
  fake_state.syncs += to.is_cpu() != from.is_cpu() && !non_blocking;
  host(to).copy_(host(from));
  return to;
}

// CUDA takes up to 64 pairs of tensors in one launch, if they are dense and alike. Otherwise each has its own.
template <typename Operation>
static void for_each_pair(TensorList to, TensorList from, Operation operation) {
  bool is_fused = true;
  for (size_t i = 0; i < to.size(); ++i) {
    is_fused &= to[i].dtype() == to[0].dtype() && from[i].dtype() == from[0].dtype();
    is_fused &= to[i].device() == to[0].device() && from[i].device() == to[0].device();
    is_fused &= to[i].sizes() == from[i].sizes() && to[i].strides() == from[i].strides();
    is_fused &= to[i].is_non_overlapping_and_dense();
  }
  for (size_t i = 0; i < to.size(); ++i) {
    if (is_fused && i % 64 == 0) launch();
    is_fused ? operation(host(to[i]), host(from[i])) : operation(to[i], from[i]);
  }
}

static void copy_many(TensorList to, TensorList from, bool non_blocking) {
  for_each_pair(to, from, [&](const Tensor& one, const Tensor& other) { one.copy_(other, non_blocking); });
}

static void add_many(TensorList to, TensorList from, const Scalar& alpha) {
  for_each_pair(to, from, [&](const Tensor& one, const Tensor& other) { one.add_(other, alpha); });
}

static void assert_async(const Tensor& condition, c10::string_view) {
  launch();
  if (!host(condition).is_nonzero()) fake_state.error = kAssert;
}

static Generator& generator() {
  static auto own = at::detail::createCPUGenerator(0);
  return own;
}

static void swap_generators() {
  auto cpu = at::detail::getDefaultCPUGenerator();
  Tensor state = cpu.get_state();
  cpu.set_state(generator().get_state());
  generator().set_state(state);
}

// Every other operator: the CPU's kernel, on the same memory.
static void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  static const std::set<std::string> waiting = {"aten::_local_scalar_dense", "aten::equal", "aten::nonzero",
                                                "aten::masked_select"};
  const auto& schema = op.schema();
  launch();
  fake_state.syncs += waiting.contains(schema.name());

  std::optional<Device> device;
  auto lower = [&](const Tensor& t) {
    if (t.defined() && (t.is_cuda() || t.dim())) {
      TORCH_CHECK(t.is_cuda() && device.value_or(t.device()) == t.device(),
                  "Expected all tensors to be on the same device, in ", schema.name());
      device = t.device();
    }
    return host(t);
  };
  size_t first = stack->size() - schema.arguments().size();
  std::vector<std::pair<Tensor, Tensor>> written;  // Each with its alias on the host.
  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    auto& value = (*stack)[first + i];
    if (value.isTensor()) {
      Tensor original = value.toTensor();
      value = lower(original);
      auto* alias = schema.arguments()[i].alias_info();
      if (alias && alias->isWrite()) written.emplace_back(original, value.toTensor());
    } else if (value.isTensorList()) {
      std::vector<Tensor> list;
      for (auto& t : value.toTensorVector()) list.push_back(lower(t));
      value = list;
    } else if (value.isOptionalTensorList()) {  // Indices, which may be on the host.
      c10::List<std::optional<Tensor>> list;
      for (auto& t : value.toOptionalTensorVector()) list.push_back(t ? std::optional(host(*t)) : t);
      value = list;
    } else if (value.isDevice()) {
      value = Device(kCPU);
    }
  }

  bool is_random = op.hasTag(Tag::nondeterministic_seeded);
  if (is_random) swap_generators();
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  if (is_random) swap_generators();

  for (auto& [original, alias] : written) {
    if (original.sizes() != alias.sizes()) host(resize(original, alias.sizes(), {})).copy_(alias);
    if (fake_state.miscomputes && schema.name() == "aten::mm") *static_cast<char*>(original.data_ptr()) ^= 1;
  }
  auto lift = [&](const Tensor& t) {
    for (auto& [original, alias] : written)
      if (alias.is_same(t)) return original;
    return upload(t, device.value_or(Device(kCUDA, current)));
  };
  for (size_t i = first; i < stack->size(); ++i) {
    auto& value = (*stack)[i];
    if (value.isTensor()) {
      value = lift(value.toTensor());
    } else if (value.isTensorList()) {
      std::vector<Tensor> list;
      for (auto& t : value.toTensorVector()) list.push_back(lift(t));
      value = list;
    }
  }
}

TORCH_LIBRARY_IMPL(_, CUDA, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>()); }

TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  m.impl("empty.memory_format", empty_on_device);
  m.impl("empty_strided", empty_strided_on_device);
  m.impl("resize_", resize);
  m.impl("copy_", copy_one);
  m.impl("_foreach_copy_", copy_many);
  m.impl("_foreach_add_.List", add_many);
  m.impl("_assert_async.msg", assert_async);
  m.impl("as_strided", native::as_strided_tensorimpl);
  m.impl("view", native::view);
  m.impl("unfold", native::unfold);
  m.impl("_reshape_alias", native::_reshape_alias);
  m.impl("set_.source_Tensor", native::set_tensor_);
  m.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, Storage)>(native::set_));
  m.impl("set_.source_Storage_storage_offset", set_storage);
  m.impl("view_as_real", native::view_as_real);
  m.impl("view_as_complex", native::view_as_complex);
}

TORCH_LIBRARY(fake, m) {
  m.def("host(Tensor t) -> Tensor", host);
  m.def("check() -> ()", check);
  m.def("reallocate(Tensor t, int bytes) -> ()", [](Tensor t, int64_t bytes) {
    c10::OptionalDeviceGuard on(t.device());
    t.storage().set_data_ptr_noswap(device_memory.allocate(bytes));
    t.storage().set_nbytes(bytes);
  });
  m.def("seed(int seed) -> ()", [](int64_t seed) { generator().set_current_seed(seed); });
  m.def("get_state() -> Tensor", [] { return generator().get_state(); });
  m.def("set_state(Tensor state) -> ()", [](Tensor state) { generator().set_state(state); });
}
