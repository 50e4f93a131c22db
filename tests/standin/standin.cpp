// An accelerator with two devices, made of host memory. It has what tracesplit meets on a real one:
// an allocator, generators, streams and autograd threads. Its kernels are the CPU's.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <map>
#include <mutex>
#include <thread>

#include "block_cache.h"
#include "like_cuda.h"

namespace {

using namespace c10;
using at::Tensor;

constexpr DeviceType kStandIn = DeviceType::PrivateUse1;
constexpr DeviceIndex kDevices = 2;
constexpr int64_t kBlock = 512;

thread_local DeviceIndex current_device = 0;
thread_local StreamId current_streams[kDevices];
// While a kernel runs, what it allocates on the host counts on this device.
thread_local std::optional<DeviceIndex> kernel_device;
// `waits` counts the times that the host would wait for a real device.
std::atomic<int64_t> waits{0}, synchronisations{0}, recorded_events{0};

DeviceIndex or_current(DeviceIndex index) { return index < 0 ? current_device : index; }

// Memory

struct Memory {
  std::mutex lock;
  CachingDeviceAllocator::DeviceStats stats;
  int64_t capacity = int64_t(4) << 30;

  double fraction = 1;  // The share of the capacity that this process may take
  std::shared_ptr<BlockCache> cache;  // Without one, each block is reserved by itself.
  bool keeps_totals = true;  // cudaMallocAsync reports only the current bytes and their peak.
};
Memory* const memories = new Memory[kDevices];  // Never destroyed: tensors outlive static objects.

struct Block {
  void* data;
  int64_t nbytes;
  Memory& memory;
  std::shared_ptr<BlockCache> cache;
  BlockCache::Range range;
};

void release(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  // A read after the free then gives NaN, and not the right answer by luck.
  memset(block->data, 0xff, block->nbytes);
  free(block->data);
  std::lock_guard guard(block->memory.lock);
  block->memory.stats.allocated_bytes[0].decrease(block->range.nbytes);
  if (!block->cache) return block->memory.stats.reserved_bytes[0].decrease(block->nbytes);
  block->cache->give_back(block->range.address);
  if (block->cache != block->memory.cache) block->cache->release_unused();
}

DataPtr acquire(size_t wanted, DeviceIndex index, Device label) {
  if (wanted == 0) return {nullptr, label};
  int64_t nbytes = (int64_t(wanted) + kBlock - 1) / kBlock * kBlock;
  Memory& memory = memories[index];
  std::lock_guard guard(memory.lock);
  int64_t capacity = memory.capacity * memory.fraction;
  std::optional<BlockCache::Range> range;
  if (memory.cache) {
    range = memory.cache->take(nbytes, capacity);
  } else if (memory.stats.reserved_bytes[0].current + nbytes <= capacity) {
    range = {0, nbytes};
    memory.stats.reserved_bytes[0].increase(nbytes);
  }
  memory.stats.num_ooms += !range;
  TORCH_CHECK_WITH(OutOfMemoryError, range, "Stand-in out of memory. Tried to allocate ", nbytes, " bytes.");
  memory.stats.allocated_bytes[0].increase(range->nbytes);
  auto* block = new Block{aligned_alloc(kBlock, nbytes), nbytes, memory, memory.cache, *range};
  return {block->data, block, release, label};
}

struct StandInAllocator : DeviceAllocator {
  DataPtr allocate(size_t nbytes) override {
    return acquire(nbytes, current_device, Device(kStandIn, current_device));
  }
  void copy_data(void* to, const void* from, size_t n) const override { memcpy(to, from, n); }
  bool initialized() override { return true; }
  void emptyCache(MempoolId_t) override {
    Memory& memory = memories[current_device];
    std::lock_guard guard(memory.lock);
    if (memory.cache) memory.cache->release_unused();
  }
  void recordStream(const DataPtr&, Stream) override {}
  void resetAccumulatedStats(DeviceIndex) override {}
  void resetPeakStats(DeviceIndex index) override {
    std::lock_guard guard(memories[index].lock);
    memories[index].stats.allocated_bytes[0].reset_peak();
  }
  CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex index) override {
    std::lock_guard guard(memories[index].lock);
    auto stats = memories[index].stats;
    if (!memories[index].keeps_totals) stats.allocated_bytes[0].allocated = 0;
    return stats;
  }
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex index) override {
    Memory& memory = memories[index];
    std::lock_guard guard(memory.lock);
    int64_t reserved = memory.stats.reserved_bytes[0].current;
    return {std::max<int64_t>(memory.capacity - reserved, 0), memory.capacity};
  }
} device_allocator;

struct HostAllocator : Allocator {
  Allocator* plain = GetCPUAllocator();

  DataPtr allocate(size_t nbytes) override {
    return kernel_device ? acquire(nbytes, *kernel_device, kCPU) : plain->allocate(nbytes);
  }
  void copy_data(void* to, const void* from, size_t n) const override { memcpy(to, from, n); }
} host_allocator;

// As cuBLAS does, each thread takes a workspace at its first matmul on a device, and keeps it.
struct Blas {
  std::mutex lock;
  int64_t nbytes = 0;
  std::map<std::pair<std::thread::id, DeviceIndex>, DataPtr> workspaces;

  void use(DeviceIndex index) {
    std::lock_guard guard(lock);
    DataPtr& own = workspaces[{std::this_thread::get_id(), index}];
    if (!own) own = acquire(nbytes, index, Device(kStandIn, index));
  }
  void reset(int64_t size) {
    std::lock_guard guard(lock);
    workspaces.clear();
    nbytes = size;
  }
};
Blas& blas = *new Blas;

// Generators, streams and events

struct StandInGenerator : GeneratorImpl {
  at::Generator host = at::detail::createCPUGenerator();

  explicit StandInGenerator(DeviceIndex index)
      : GeneratorImpl(Device(kStandIn, index), DispatchKeySet(DispatchKey::PrivateUse1)) {}
  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed); }
  uint64_t current_seed() const override { return host.current_seed(); }
  uint64_t seed() override { return host.seed(); }
  void set_offset(uint64_t) override {}
  uint64_t get_offset() const override { return 0; }
  void set_state(const TensorImpl& to) override { host.unsafeGetGeneratorImpl()->set_state(to); }
  intrusive_ptr<TensorImpl> get_state() const override {
    return host.unsafeGetGeneratorImpl()->get_state();
  }
  GeneratorImpl* clone_impl() const override {
    auto* copy = new StandInGenerator(device_.index());
    copy->host = host.clone();
    return copy;
  }
};

at::Generator new_generator(DeviceIndex index) {
  return at::make_generator<StandInGenerator>(or_current(index));
}
at::Generator* const default_generators = new at::Generator[]{new_generator(0), new_generator(1)};

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  at::Generator getNewGenerator(DeviceIndex index) const override { return new_generator(index); }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_generators[or_current(index)];
  }
  Allocator* getPinnedMemoryAllocator() const override { return host_allocator.plain; }
  void resizePrivateUse1Bytes(const Storage& storage, size_t nbytes) const override {
    DataPtr resized = acquire(nbytes, storage.device().index(), storage.device());
    if (size_t kept = std::min(nbytes, storage.nbytes())) memcpy(resized.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(resized));
    storage.set_nbytes(nbytes);
  }
};

// Kernels finish before they return, so streams only have numbers, and waits are only counted.
struct Guard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kStandIn; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return Device(kStandIn, current_device); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    current_device = or_current(device.index());
  }
  Device exchangeDevice(Device device) const override {
    Device old = getDevice();
    setDevice(device);
    return old;
  }
  Stream getStream(Device device) const override {
    return Stream(Stream::UNSAFE, device, current_streams[or_current(device.index())]);
  }
  Stream getDefaultStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getNewStream(Device device, int) const override {
    static std::atomic<StreamId> count{0};
    return Stream(Stream::UNSAFE, device, ++count);
  }
  Stream exchangeStream(Stream stream) const override {
    Stream old = getStream(stream.device());
    current_streams[or_current(stream.device_index())] = stream.id();
    return old;
  }
  void record(void**, const Stream&, DeviceIndex, EventFlag) const override { ++recorded_events; }
  void block(void*, const Stream&) const override { ++synchronisations; }
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override { ++synchronisations, ++waits; }
  void synchronizeStream(const Stream&) const override { ++synchronisations, ++waits; }
  void synchronizeDevice(DeviceIndex) const override { ++synchronisations, ++waits; }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

// Kernels

Tensor laid_like(const Tensor& like, const Storage& storage) {
  auto key = storage.device().is_cpu() ? DispatchKey::CPU : DispatchKey::PrivateUse1;
  auto tensor = at::detail::make_tensor<TensorImpl>(Storage(storage), DispatchKeySet(key), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// The same bytes, labelled as the host's. They stay the device storage's to free.
Storage borrowed(const Storage& storage) {
  DataPtr data(storage.data_ptr().get(), kCPU);
  return Storage(Storage::use_byte_size_t(), storage.nbytes(), std::move(data), &host_allocator, true);
}

// The bytes of a storage that a kernel has made, labelled as the device's.
DataPtr adopted(const Storage& host, Device device) {
  auto let_go = [](void* context) { delete static_cast<Storage*>(context); };
  return {host.mutable_data(), new Storage(host), let_go, device};
}

// One call of a CPU kernel on device tensors. Nothing is copied.
class HostCall {
 public:
  void run(const OperatorHandle& op, torch::jit::Stack* stack) {
    const auto& parameters = op.schema().arguments();
    auto arguments = stack->end() - parameters.size();
    for (size_t i = 0; i < parameters.size(); i++) {
      const AliasInfo* alias = parameters[i].alias_info();
      lower(arguments[i], alias && alias->isWrite());
    }
    if (!device) device = Device(kStandIn, current_device);
    for (size_t i = 0; i < parameters.size(); i++) {
      if (parameters[i].name() == "generator") arguments[i] = host_generator(arguments[i]);
    }
    if (op.operator_name().name.ends_with("mm")) blas.use(device->index());
    waits += reads_back(op, arguments);
    run_kernel(op, stack);
    follow_changes();
    for (auto result = stack->end() - op.schema().returns().size(); result != stack->end(); ++result) {
      lift(*result);
    }
  }

 private:
  struct StoragePair { Storage device, host; };
  struct TensorPair { Tensor device, host; bool is_written; };

  std::optional<Device> device;
  std::vector<StoragePair> storages;
  std::vector<TensorPair> tensors;

  // Whether the host needs a value from the device, for the result or for its shape.
  static bool reads_back(const OperatorHandle& op, torch::jit::Stack::iterator arguments) {
    if (op.operator_name().name == "aten::index") {
      auto indices = arguments[1].toListRef();
      return std::ranges::any_of(indices, [](auto& i) { return i.isTensor() && i.toTensor().dtype() == kBool; });
    }
    return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
  }

  at::Generator host_generator(const IValue& given) {
    auto generator = given.isNone() ? default_generators[device->index()] : given.toGenerator();
    TORCH_CHECK(generator.device().type() == kStandIn, "Expected a generator on ", *device);
    return generator.get<StandInGenerator>()->host;
  }

  void run_kernel(const OperatorHandle& op, torch::jit::Stack* stack) {
    struct Scope {
      std::optional<DeviceIndex> outer = kernel_device;
      ~Scope() { kernel_device = outer; }
    } scope;
    kernel_device = device->index();
    impl::ExcludeDispatchKeyGuard plain(
        autograd_dispatch_keyset_with_ADInplaceOrView | python_ks | autocast_dispatch_keyset);
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  }

  void lower(IValue& value, bool is_written) {
    if (value.isTensor()) {
      value = lower(value.toTensor(), is_written);
    } else if (value.isStorage()) {
      value = lower(value.toStorage());
    } else if (value.isDevice() && value.toDevice().type() == kStandIn) {
      device = Device(kStandIn, or_current(value.toDevice().index()));
      value = Device(kCPU);
    } else if (value.isList()) {
      auto list = value.toList().copy();
      for (size_t i = 0; i < list.size(); i++) {
        if (list.get(i).isTensor()) list.set(i, lower(list.get(i).toTensor(), is_written));
      }
      value = list;
    }
  }

  Tensor lower(const Tensor& tensor, bool is_written) {
    if (!tensor.defined() || tensor.device().type() != kStandIn) return tensor;
    if (!device) device = tensor.device();
    for (auto& pair : tensors) {
      if (pair.device.is_same(tensor)) {
        pair.is_written |= is_written;
        return pair.host;
      }
    }
    tensors.push_back({tensor, laid_like(tensor, lower(tensor.storage())), is_written});
    return tensors.back().host;
  }

  Storage lower(const Storage& storage) {
    for (auto& pair : storages) {
      if (pair.device.is_alias_of(storage)) return pair.host;
    }
    storages.push_back({storage, borrowed(storage)});
    return storages.back().host;
  }

  // A kernel may have resized a storage, or given an operand another storage or shape.
  void follow_changes() {
    for (auto& pair : storages) {
      if (pair.device.data() != pair.host.data()) {
        pair.device.set_data_ptr_noswap(adopted(pair.host, pair.device.device()));
        pair.device.set_nbytes(pair.host.nbytes());
      }
    }
    for (auto& [own, host, is_written] : tensors) {
      if (!is_written) continue;
      TensorImpl* impl = own.unsafeGetTensorImpl();
      Storage storage = lift(host.storage());
      if (!storage.is_alias_of(own.storage())) impl->set_storage_keep_dtype(storage);
      bool is_same = own.sizes() == host.sizes() && own.strides() == host.strides() &&
                     own.storage_offset() == host.storage_offset();
      if (!is_same) impl->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
    }
  }

  void lift(IValue& value) {
    if (value.isTensor()) {
      value = lift(value.toTensor());
    } else if (value.isTensorList()) {
      auto list = value.toTensorVector();
      for (auto& tensor : list) tensor = lift(tensor);
      value = list;
    }
  }

  Tensor lift(const Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    for (auto& pair : tensors) {
      if (pair.host.is_same(tensor)) return pair.device;
    }
    return laid_like(tensor, lift(tensor.storage()));
  }

  Storage lift(const Storage& host) {
    for (auto& pair : storages) {
      if (pair.host.is_alias_of(host)) return pair.device;
    }
    Storage own(Storage::use_byte_size_t(), host.nbytes(), adopted(host, *device), &device_allocator, true);
    storages.push_back({own, host});
    return own;
  }
};

void on_host(const OperatorHandle& op, torch::jit::Stack* stack) { HostCall().run(op, stack); }

Tensor hosted(const Tensor& t) { return t.is_cpu() ? t : laid_like(t, borrowed(t.storage())); }

Tensor copy_between(const Tensor& from, const Tensor& to, bool non_blocking) {
  waits += !non_blocking && from.is_cpu() != to.is_cpu();
  impl::ExcludeDispatchKeyGuard plain(autograd_dispatch_keyset_with_ADInplaceOrView | python_ks);
  hosted(to).copy_(hosted(from));
  return to;
}

// The fallback alone would lose to composite kernels, where the CPU has one of its own.
bool runs_on_host(const OperatorHandle& op) {
  const auto& [name, overload] = op.operator_name();
  if (!name.starts_with("aten::") || !op.hasSchema()) return false;
  if (name == "aten::native_dropout" || name == "aten::_fused_sdp_choice") return false;
  if (name == "aten::_scaled_dot_product_flash_attention_for_cpu") return false;
  bool is_convolution = name == "aten::convolution" || name == "aten::convolution_backward";
  return (is_convolution && overload.empty()) || op.hasKernelForDispatchKey(DispatchKey::CPU);
}

}  // namespace

TORCH_LIBRARY(standin, library) {
  library.def("default_generator(int index) -> Generator?",
              [](int64_t index) { return default_generators[index]; });
  library.def("set_capacity", [](int64_t index, int64_t nbytes) { memories[index].capacity = nbytes; });
  library.def("set_fraction", [](int64_t index, double share) { memories[index].fraction = share; });
  library.def("fraction", [](int64_t index) { return memories[index].fraction; });
  library.def("keep_totals", [](bool keeps) { memories[current_device].keeps_totals = keeps; });
  library.def("set_cache", [](bool is_expandable, int64_t scale) {
    device_allocator.emptyCache({});
    Memory& memory = memories[current_device];
    memory.cache = scale ? std::make_shared<BlockCache>(memory.stats, is_expandable, scale) : nullptr;
    memory.stats.inactive_split_bytes[0] = {};
  });
  library.def("prefer_cudnn", [](bool on) { like_cuda::prefers_cudnn_from_next_choice = on; });
  library.def("borrow", hosted);
  library.def("waits", [] { return waits.load(); });
  library.def("reset_blas", [](int64_t nbytes) { blas.reset(nbytes); });
  library.def("synchronisations", [] { return synchronisations.load(); });
  library.def("recorded_events", [] { return recorded_events.load(); });
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&on_host>());
}

// A copy resolves lazy conjugates and negations itself. Their fallbacks would copy, without end.
TORCH_LIBRARY_IMPL(aten, Conjugate, library) {
  library.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, Negative, library) {
  library.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  SetAllocator(kStandIn, &device_allocator);
  SetCPUAllocator(&host_allocator, 1);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library.impl("_copy_from", copy_between);
  library.impl("record_stream", [](Tensor&, Stream) {});
  for (const auto& name : Dispatcher::singleton().getAllOpNames()) {
    if (runs_on_host(*Dispatcher::singleton().findOp(name))) {
      library.impl(toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&on_host>());
    }
  }
}
