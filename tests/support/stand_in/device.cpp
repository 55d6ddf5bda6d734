// A "cuda" device for a machine that has none: host memory behind torch's real CUDA dispatch key.
// Kernels run at once, in the calling thread. fake_cuda.py reads and sets `fake_state`.
// In a CUDA build of torch, this library is loaded after torch's own and takes its place.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/transformers/attention.h>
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
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include <bit>
#include <map>
#include <set>

#include "streams.h"

using namespace at;

enum Error { kHealthy, kEcc, kAssert };

// The same fields, in the same order, as `State` in fake_cuda.py, which explains them.
struct State {
  std::atomic<long> operations, syncs, drains, allocated, peak, pinned, contexts, capacity, error, miscomputes;
};

static thread_local int current = 0;  // As in CUDA, a new thread starts on device 0.
static thread_local int current_stream = 0;
// This and the allocators' tables are never destroyed, since tensors are still freed while the process exits.
static auto& streams = *new Streams;

extern "C" {
State fake_state;
int fake_get_device() { return current; }
void fake_set_device(int index) { current = index; }
int fake_get_stream() { return current_stream; }
void fake_set_stream(int stream) { current_stream = stream; }
int fake_new_stream() { return streams.take_from_pool(); }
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
  streams.launch(current_stream);
}

// Polls count as one wait for as long as nothing is launched between them.
static void wait_on_host(const Clock& event, bool is_poll = false) {
  static std::atomic<long> polled_after = -1;
  bool is_news = streams.reach(event);
  if (is_poll && (!is_news || polled_after.exchange(fake_state.operations) == fake_state.operations)) return;
  ++fake_state.syncs;
  fake_state.drains += streams.is_idle(0);
}

// ---- Memory

template <bool is_pinned>
struct Memory : Allocator {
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
    streams.forget(data);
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
  Stream getStream(Device d) const override { return Stream(Stream::UNSAFE, d, current_stream); }
  Stream getDefaultStream(Device d) const override { return Stream(Stream::DEFAULT, d); }
  Stream getNewStream(Device d, int) const override { return Stream(Stream::UNSAFE, d, streams.take_from_pool()); }
  Stream exchangeStream(Stream s) const override {
    return Stream(Stream::UNSAFE, s.device(), std::exchange(current_stream, s.id()));
  }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  void record(void** event, const Stream& s, DeviceIndex, c10::EventFlag) const override {
    delete static_cast<Clock*>(std::exchange(*event, new Clock(streams.record(s.id()))));
  }
  void block(void* event, const Stream& s) const override {
    if (event) streams.wait(s.id(), *static_cast<Clock*>(event));
  }
  bool queryEvent(void* event) const override {
    if (event) wait_on_host(*static_cast<Clock*>(event), true);
    return true;
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Clock*>(event); }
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
C10_REGISTER_CLASS_WITH_PRIORITY(CUDAHooksRegistry, CUDAHooks, c10::REGISTRY_PREFERRED, CUDAHooks);
}  // namespace at

// DDP times its passes, in a CUDA build with events of the real device.
struct NoTimer : c10d::Timer {
  std::optional<int64_t> measureDifference(Event, Event) override { return {}; }
};
static bool has_timer = (c10d::TimerRegistry()->Register(
                             kCUDA, [](Device) { return std::make_unique<NoTimer>(); }, c10::REGISTRY_PREFERRED),
                         true);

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
  streams.touch(current_stream, result, true, "a kernel");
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
  streams.touch(current_stream, from, false, "copy_");
  streams.touch(current_stream, to, true, "copy_");
  if (non_blocking && to.is_cpu() && to.numel() && pinned_memory.contains(static_cast<const char*>(to.data_ptr()))) {
    // Until the host has waited for the copy, it finds NaNs there.
    streams.when_done(current_stream, [to = to.detach(), value = host(from).clone()] {
      c10::InferenceMode any_tensor;
      to.copy_(value);
    });
    if (to.is_non_overlapping_and_dense()) memset(to.data_ptr(), 0xff, to.nbytes());
    return to;
  }
  if (to.is_cpu() || (from.is_cpu() && !non_blocking)) wait_on_host(streams.record(current_stream));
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
    if (is_fused) streams.touch(current_stream, from[i], false, "_foreach");
    if (is_fused) streams.touch(current_stream, to[i], true, "_foreach");
    is_fused ? operation(host(to[i]), host(from[i])) : operation(to[i], from[i]);
  }
}

static void copy_many(TensorList to, TensorList from, bool non_blocking) {
  for_each_pair(to, from, [&](const Tensor& one, const Tensor& other) { one.copy_(other, non_blocking); });
}

static void add_many(TensorList to, TensorList from, const Scalar& alpha) {
  for_each_pair(to, from, [&](const Tensor& one, const Tensor& other) { one.add_(other, alpha); });
}

static void assert_async(const Tensor& condition, std::string_view) {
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
  // CUDA has no deterministic kernel for these, according to the docstring of `torch.use_deterministic_algorithms`.
  static const std::set<std::string> nondeterministic = {
      "aten::_adaptive_avg_pool2d_backward", "aten::_adaptive_avg_pool3d_backward", "aten::_ctc_loss_backward",
      "aten::adaptive_max_pool2d_backward", "aten::avg_pool3d_backward", "aten::fractional_max_pool2d_backward",
      "aten::fractional_max_pool3d_backward", "aten::grid_sampler_2d_backward", "aten::grid_sampler_3d_backward",
      "aten::histc", "aten::nll_loss2d_forward", "aten::put_", "aten::reflection_pad1d_backward",
      "aten::reflection_pad2d_backward", "aten::reflection_pad3d_backward", "aten::upsample_bicubic2d_backward",
      "aten::upsample_bilinear2d_backward", "aten::upsample_linear1d_backward", "aten::upsample_trilinear3d_backward"};
  const auto& schema = op.schema();
  if (nondeterministic.contains(schema.name())) globalContext().alertNotDeterministic(schema.name());
  launch();

  std::optional<Device> device;
  bool writes = false;
  auto lower = [&](const Tensor& t) {
    streams.touch(current_stream, t, writes, schema.name());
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
    auto* alias = schema.arguments()[i].alias_info();
    writes = alias && alias->isWrite();
    if (value.isTensor()) {
      Tensor original = value.toTensor();
      value = lower(original);
      if (writes) written.emplace_back(original, value.toTensor());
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

  if (waiting.contains(schema.name())) wait_on_host(streams.record(current_stream));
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

// What a CPU build does for an operator that has no kernel for CUDA.
static void run_without_cuda(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  for (auto key : {DispatchKey::CompositeExplicitAutogradNonFunctional, DispatchKey::CompositeExplicitAutograd,
                   DispatchKey::CompositeImplicitAutograd})
    if (op.hasKernelForDispatchKey(key)) return op.callBoxedForDispatchKey(key, *stack);
  run_on_host(op, stack);
}

// Covers the real kernels of a CUDA build. Of several kernels for one operator, the dispatcher takes the newest.
static void cover_real_kernels(torch::Library& m) {
  auto& dispatcher = c10::Dispatcher::singleton();
  for (auto& name : dispatcher.getAllOpNames())
    if (name.getNamespace() == "aten" && dispatcher.findOp(name)->hasKernelForDispatchKey(DispatchKey::CUDA))
      m.impl(toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&run_without_cuda>());
  native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(nullptr);
}

TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;
  c10::WarningUtils::WarningHandlerGuard about_overriding(&silence);
  cover_real_kernels(m);
  m.impl("record_stream", [](Tensor&, Stream) {});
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

static std::vector<int64_t> as_list(const Clock& event) { return {event.begin(), event.end()}; }

static Clock as_clock(IntArrayRef list) {
  Clock event;
  std::copy(list.begin(), list.end(), event.begin());
  return event;
}

TORCH_LIBRARY(fake, m) {
  m.def("host(Tensor t) -> Tensor", host);
  m.def("check() -> ()", check);
  m.def("record(int stream) -> int[]", [](int64_t stream) { return as_list(streams.record(stream)); });
  m.def("record_all() -> int[]", [] { return as_list(streams.record_all()); });
  m.def("wait(int stream, int[] event) -> ()",
        [](int64_t stream, IntArrayRef event) { streams.wait(stream, as_clock(event)); });
  m.def("wait_on_host(int[] event, bool is_poll) -> ()",
        [](IntArrayRef event, bool is_poll) { wait_on_host(as_clock(event), is_poll); });
  m.def("launch(int stream, str kernel, Tensor read, Tensor? written) -> ()",
        [](int64_t stream, std::string kernel, Tensor read, std::optional<Tensor> written) {
          ++fake_state.operations;
          streams.launch(stream);
          streams.touch(stream, read, false, kernel);
          if (written) streams.touch(stream, *written, true, kernel);
        });
  m.def("reallocate(Tensor t, int bytes) -> ()", [](Tensor t, int64_t bytes) {
    c10::OptionalDeviceGuard on(t.device());
    t.storage().set_data_ptr_noswap(device_memory.allocate(bytes));
    t.storage().set_nbytes(bytes);
  });
  m.def("seed(int seed) -> ()", [](int64_t seed) { generator().set_current_seed(seed); });
  m.def("get_state() -> Tensor", [] { return generator().get_state(); });
  m.def("set_state(Tensor state) -> ()", [](Tensor state) { generator().set_state(state); });
}
