// Two devices of type "cuda" for a CPU build of torch. Their memory is the host's, and their kernels are the CPU's.
//
// Each op is sent to `run_on_cpu`, which gives the CPU's kernel a "twin" of each tensor: the same memory, labelled as
// the host's. On the way it applies CUDA's rules about devices, and counts what would make a real GPU wait.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <regex>

using namespace c10;
using at::Tensor;
using Names = std::set<std::string>;
using Stack = torch::jit::Stack;

// Python reads and writes this. See `Counters` in __init__.py.
struct Counters {
  int64_t syncs, to_host, to_device, allocated, peak, limit, asserted;
};
extern "C" {
Counters counters;
}

// ---------------------------------------------------------------------------------------------------- The devices

constexpr DeviceIndex DEVICE_COUNT = 2;
thread_local DeviceIndex current_index = 0;
static at::Generator generators[] = {at::detail::createCPUGenerator(0), at::detail::createCPUGenerator(0)};

static Device current_device() { return {kCUDA, current_index}; }

struct Guard : impl::NoOpDeviceGuardImpl<kCUDA> {
  Device exchangeDevice(Device device) const override {
    auto before = current_device();
    setDevice(device);
    return before;
  }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < DEVICE_COUNT, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_index = device.index();
  }
  Device getDevice() const override { return current_device(); }
  DeviceIndex deviceCount() const noexcept override { return DEVICE_COUNT; }

  // There is one stream, and nothing is asynchronous.
  Stream getStream(Device device) const noexcept override {
    return Stream(Stream::DEFAULT, device.has_index() ? device : current_device());
  }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  DeviceIndex deviceCount() const override { return DEVICE_COUNT; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  Allocator* getPinnedMemoryAllocator() const override { return GetAllocator(kCPU); }
};

// ---------------------------------------------------------------------------------------------------- Their memory

struct Block {
  DataPtr host;
  int64_t size;
  ~Block() { counters.allocated -= size; }
};

struct Memory : Allocator {
  DataPtr allocate(size_t size) override {
    bool fits = !counters.limit || counters.allocated + size <= counters.limit;
    TORCH_CHECK_WITH(OutOfMemoryError, fits, "CUDA out of memory.");
    counters.allocated += size;
    counters.peak = std::max(counters.peak, counters.allocated);
    auto block = new Block{GetAllocator(kCPU)->allocate(size), (int64_t)size};
    return {block->host.get(), block, [](void* block) { delete (Block*)block; }, current_device()};
  }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
} memory;

static void lay_out_like(const Tensor& tensor, const Tensor& like) {
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
}

// A tensor like `like` over this storage, for the backend `key`.
static Tensor tensor_over(Storage storage, DispatchKey key, const Tensor& like) {
  auto tensor = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), like.dtype());
  lay_out_like(tensor, like);
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// ---------------------------------------------------------------------------------------------------- CUDA's rules

static const Names ONLY_METADATA{"resize_", "set_", "is_set_to"};
static const Names TAKE_HOST_INDICES{"index", "_index_put_impl_"};
static const Names TAKE_HOST_SCALARS{
    "fill_", "masked_fill_", "index_fill_", "_index_put_impl_", "where", "floor_divide", "rsub"};
static const Names WAITING{
    "_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "unique_dim", "unique_consecutive",
    "bincount"};
// Where the CPU's kernel of one of these raises about a value, CUDA's has a device-side assert.
static const Names ASSERTING{
    "index", "_index_put_impl_", "index_select", "gather", "scatter", "nll_loss_forward", "binary_cross_entropy",
    "multinomial", "bernoulli_", "_assert_async"};
static const std::regex ABOUT_A_VALUE("out of (range|bounds)|between 0 and 1|contains either|p_in");

// One call of an op on a pretend GPU.
class Call {
 public:
  Call(const OperatorHandle& op, Stack& stack)
      : op(op), name(op.schema().name().substr(strlen("aten::"))), stack(stack),
        first(stack.size() - op.schema().arguments().size()) {}

  void run() {
    auto& arguments = op.schema().arguments();
    bool is_view = !arguments.empty() && arguments[0].alias_info() && !op.schema().is_mutable();
    if (is_view || ONLY_METADATA.count(name)) return call_cpu_kernel();
    check_alive();

    for (size_t i = 0; i < arguments.size(); i++) argument(i) = to_host(argument(i), arguments[i]);
    for (auto other : other_devices) {
      TORCH_CHECK(other == *device, "Expected all tensors to be on the same device, but found at least two devices, ",
                  *device, " and ", other, "! (", name, ")");
    }
    count_waits();

    DeviceGuard guard(*device);
    compute();
    for (auto& [given, twin] : twins) follow_resize(given, twin);
    for (size_t i = first; i < stack.size(); i++) stack[i] = to_device(stack[i]);
  }

 private:
  const OperatorHandle& op;
  const std::string name;
  Stack& stack;
  const size_t first;  // the position of the first argument, and later of the first result
  std::optional<Device> device;
  std::vector<Device> other_devices;
  std::vector<std::pair<Tensor, Tensor>> twins;
  std::map<StorageImpl*, Storage> twin_storages;
  bool has_host_tensor = false;
  bool half_to_float = false;

  IValue& argument(size_t position) { return stack[first + position]; }
  bool is_copy() const { return name == "copy_"; }
  void call_cpu_kernel() { op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack); }
  static void check_alive() { TORCH_CHECK(!counters.asserted, "CUDA error: device-side assert triggered"); }

  // An argument as the CPU's kernel takes it.
  IValue to_host(const IValue& value, const Argument& declared) {
    TORCH_CHECK(!value.isGenerator(), "Expected a 'cuda' device type for generator but found 'cpu'");
    if (value.isDevice()) {
      device = value.toDevice().has_index() ? value.toDevice() : current_device();
      return Device(kCPU);
    }
    if (declared.name() == "half_to_float") {
      half_to_float = value.toBool();
      return false;
    }
    if (value.isList()) {
      auto list = value.toList().copy();
      for (size_t i = 0; i < list.size(); i++) list.set(i, to_host(list.get(i), declared));
      return list;
    }
    if (!value.isTensor() || !value.toTensor().defined()) return value;

    const Tensor& tensor = value.toTensor();
    bool is_index = TAKE_HOST_INDICES.count(name) && declared.name() == "indices";
    if (is_index && (tensor.is_cpu() || tensor.dtype() == kBool)) counters.syncs++;
    if (tensor.is_cpu()) {
      has_host_tensor = true;
      if (!is_index && !may_be_on_host(tensor, declared)) other_devices.push_back(tensor.device());
      return value;
    }
    if (!device) {
      device = tensor.device();
    } else if (!is_copy()) {
      other_devices.push_back(tensor.device());
    }
    return twin_of(tensor);
  }

  bool may_be_on_host(const Tensor& tensor, const Argument& declared) const {
    bool takes_scalars = op.hasTag(at::Tag::pointwise) || TAKE_HOST_SCALARS.count(name) || declared.name() == "lr";
    bool is_read_scalar = !tensor.dim() && !declared.alias_info();
    return is_copy() || (takes_scalars && is_read_scalar) || declared.name().ends_with("_lengths");
  }

  // Tensors that share a storage get twins that share one, so that the kernel sees their overlap.
  Tensor twin_of(const Tensor& tensor) {
    for (auto& [given, twin] : twins) {
      if (given.is_same(tensor)) return twin;
    }
    auto [entry, is_new] = twin_storages.try_emplace(tensor.storage().unsafeGetStorageImpl());
    if (is_new) {
      DataPtr borrowed(const_cast<void*>(tensor.storage().data()), Device(kCPU));
      entry->second = Storage({}, tensor.storage().nbytes(), std::move(borrowed), GetAllocator(kCPU), true);
    }
    return twins.emplace_back(tensor, tensor_over(entry->second, DispatchKey::CPU, tensor)).second;
  }

  void count_waits() {
    counters.syncs += WAITING.count(name);
    if (!is_copy() || !has_host_tensor) return;
    const Tensor& target = argument(0).toTensor();
    bool is_upload = twins[0].second.is_same(target);
    (is_upload ? counters.to_device : counters.to_host) += target.nbytes();
    bool non_blocking = argument(2).toBool();
    if (target.numel() && !non_blocking) counters.syncs++;
  }

  // The CPU's kernels draw from the host's generator, so it gets this device's state while they run.
  void swap_generators() {
    if (!op.hasTag(at::Tag::nondeterministic_seeded)) return;
    auto host = at::detail::getDefaultCPUGenerator();
    auto own = generators[current_index];
    auto hosts_state = host.get_state();
    host.set_state(own.get_state());
    own.set_state(hosts_state);
  }

  void compute() {
    impl::ExcludeDispatchKeyGuard below_autograd(autograd_dispatch_keyset_with_ADInplaceOrView | autocast_dispatch_keyset);
    // Only CUDA's softmax can change the dtype, in forward and in backward.
    if (half_to_float) argument(0) = argument(0).toTensor().to(kFloat);
    auto gradient_dtype = name.ends_with("softmax_backward_data") ? argument(3).toScalarType() : kFloat;
    if (gradient_dtype != kFloat) argument(3) = argument(0).toTensor().scalar_type();

    swap_generators();
    try {
      call_cpu_kernel();
    } catch (std::exception& error) {
      swap_generators();
      counters.asserted = ASSERTING.count(name) && std::regex_search(error.what(), ABOUT_A_VALUE);
      check_alive();
      throw;
    }
    swap_generators();
    if (gradient_dtype != kFloat) stack.back() = stack.back().toTensor().to(gradient_dtype);
  }

  static void follow_resize(const Tensor& given, const Tensor& twin) {
    auto& storage = twin.storage();
    if (storage.nbytes() != given.storage().nbytes()) {
      given.storage().set_data_ptr_noswap(memory.clone(storage.data(), storage.nbytes()));
      given.storage().set_nbytes(storage.nbytes());
    }
    if (given.sizes() != twin.sizes()) lay_out_like(given, twin);
  }

  // A result as the caller gets it.
  IValue to_device(const IValue& value) {
    if (value.isTensorList()) {
      auto list = value.toList();
      for (size_t i = 0; i < list.size(); i++) list.set(i, to_device(list.get(i)));
    }
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    const Tensor& result = value.toTensor();
    for (auto& [given, twin] : twins) {
      if (twin.is_same(result)) return given;
    }
    if (is_copy()) return value;
    auto size = result.storage().nbytes();
    auto data = size ? memory.clone(result.storage().data(), size) : memory.allocate(0);
    return tensor_over(Storage({}, size, std::move(data), &memory, true), DispatchKey::CUDA, result);
  }
};

static void run_on_cpu(const OperatorHandle& op, DispatchKeySet, Stack* stack) { Call(op, *stack).run(); }

// ---------------------------------------------------------------------------------------------------- Installing

static bool needs_kernel(const OperatorName& name) {
  // These have one kernel for all backends, which would look for CUDA's libraries.
  static const Names CHOOSING{"aten::copy_", "aten::convolution", "aten::convolution_backward"};
  static const Names CPU_ONLY{"aten::histogram", "aten::_histogramdd_from_bin_cts"};
  auto op = *Dispatcher::singleton().findOp(name);
  if (!name.name.starts_with("aten::") || CPU_ONLY.count(name.name) || op.hasKernelForDispatchKey(DispatchKey::CUDA)) {
    return false;
  }
  return op.hasKernelForDispatchKey(DispatchKey::CPU) || (CHOOSING.count(name.name) && name.overload_name.empty());
}

extern "C" void install() {
  impl::DeviceGuardImplRegistrar(kCUDA, new Guard);
  SetAllocator(kCUDA, &memory);
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;  // torch has cached the empty ones

  // The libraries are never deleted, since that would take their kernels away.
  auto kernels = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  for (auto& name : Dispatcher::singleton().getAllOpNames()) {
    if (needs_kernel(name)) kernels->impl(toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
  }
  auto own = new torch::Library(torch::Library::DEF, "pretend_gpu", std::nullopt, __FILE__, __LINE__);
  own->def("generator", [](int64_t index) { return generators[index]; });
}

// Makes this the thread's current device, unless it is negative. Returns the one before.
extern "C" int exchange_device(int index) {
  int before = current_index;
  if (index >= 0) current_index = index;
  return before;
}
