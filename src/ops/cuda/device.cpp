#include "ops/cuda/device.h"

#include <algorithm>

#include "base/fail.h"
#include "base/units.h"
#include "ops/cuda/kernels.h"
#include "platform/machine.h"

namespace sluice::ops::cuda {
namespace {

// From driver 580 on, one cudaHostRegister of 512 GiB or more fails. Far smaller pieces cost nothing, and every
// offloaded model then has several.
constexpr uint64_t kLargestPinning = 32 * kGiB;
constexpr uint64_t kLargestKernelCopy = kMiB / 2;

// A thread starts on GPU 0.
void use_gpu(int index) {
  thread_local int current = 0;
  if (index == current) return;
  check_cuda(cudaSetDevice(index), "choose a GPU");
  current = index;
}

class CudaEvent final : public device::Event {
 public:
  CudaEvent() { check_cuda(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "create an event"); }
  ~CudaEvent() override { cudaEventDestroy(event_); }
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;

  void wait() override { check_cuda(cudaEventSynchronize(event_), "finish its work"); }
  static cudaEvent_t of(device::Event& event) { return dynamic_cast<CudaEvent&>(event).event_; }

 private:
  cudaEvent_t event_ = nullptr;
};

}  // namespace

void check_cuda(cudaError_t status, const char* action) {
  if (status != cudaSuccess) fail("{} failed to {}: {}", kVendor.runtime, action, cudaGetErrorString(status));
}

CudaStream::CudaStream(int gpu) : gpu_(gpu) {
  use_gpu(gpu_);
  check_cuda(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "create a stream");
}

CudaStream::~CudaStream() {
  cudaStreamSynchronize(stream_);
  cudaStreamDestroy(stream_);
}

cudaStream_t CudaStream::use() {
  use_gpu(gpu_);
  ++uses_;
  return stream_;
}

cudaStream_t use_stream(CudaStream& stream) { return stream.use(); }

void CudaStream::copy(void* to, const void* from, uint64_t bytes) {
  check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, use()), "queue a copy");
}

void CudaStream::signal(device::Event& event) {
  check_cuda(cudaEventRecord(CudaEvent::of(event), use()), "record an event");
}

void CudaStream::await(device::Event& event) {
  check_cuda(cudaStreamWaitEvent(use(), CudaEvent::of(event), 0), "wait for an event");
}

void CudaStream::synchronize() { check_cuda(cudaStreamSynchronize(use()), "finish its work"); }

CudaDevice::CudaDevice(int gpu, bool graphs) : index_(gpu % visible_gpus()), graphs_(graphs) {
  for (int lane = 0; lane < device::kMostLanes; ++lane) streams_.emplace_back(index_);
  traits_ = describe_gpu(index_);
  traits_.info.largest_pinning = kLargestPinning;
}

uint64_t CudaDevice::free_bytes() const {
  use_gpu(index_);
  size_t free = 0;
  size_t total = 0;
  check_cuda(cudaMemGetInfo(&free, &total), "report free memory");
  return free;
}

device::Buffer CudaDevice::allocate(uint64_t bytes) {
  use_gpu(index_);
  void* memory = nullptr;
  const cudaError_t status = cudaMalloc(&memory, std::max<uint64_t>(bytes, 1));
  if (status != cudaSuccess) {
    fail("cannot allocate {} on {}: {}", format_bytes(bytes), name(), cudaGetErrorString(status));
  }
  return {static_cast<std::byte*>(memory), [](std::byte* owned) { cudaFree(owned); }};
}

device::Buffer CudaDevice::allocate_staging(uint64_t bytes) {
  use_gpu(index_);
  void* memory = nullptr;
  const cudaError_t status = cudaHostAlloc(&memory, std::max<uint64_t>(bytes, 1), cudaHostAllocDefault);
  if (status != cudaSuccess) fail("cannot pin {} of host memory: {}", format_bytes(bytes), cudaGetErrorString(status));
  return {static_cast<std::byte*>(memory), [](std::byte* owned) { cudaFreeHost(owned); }};
}

device::Pinning CudaDevice::pin(std::span<std::byte> memory) {
  use_gpu(index_);
#ifndef SLUICE_HIP  // the emulator pins nothing, and its tests would fill their machine
  platform::fault_in(memory);
#endif
  const cudaError_t status = cudaHostRegister(memory.data(), memory.size(), cudaHostRegisterMapped);
  if (status != cudaSuccess) {
    cudaGetLastError();  // the caller may go on without
    fail("cannot pin {} of host memory: {}", format_bytes(memory.size()), cudaGetErrorString(status));
  }
  device::Buffer pinned(memory.data(), [](std::byte* owned) { cudaHostUnregister(owned); });
  void* on_device = nullptr;
  check_cuda(cudaHostGetDevicePointer(&on_device, memory.data(), 0), "map pinned memory");
  return {std::move(pinned), static_cast<const std::byte*>(on_device)};
}

std::unique_ptr<device::Event> CudaDevice::create_event() {
  use_gpu(index_);
  return std::make_unique<CudaEvent>();
}

// The copy engines would keep each of a step's arrays waiting behind a piece of an expert.
void CudaDevice::copy_staged(void* to, const void* from, uint64_t bytes) {
  const bool aligned = (reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from) | bytes) % 4 == 0;
  if (!aligned || bytes == 0 || bytes > kLargestKernelCopy) return copy(to, from, bytes);
  copy_words(stream(), static_cast<uint32_t*>(to), static_cast<const uint32_t*>(from), static_cast<int>(bytes / 4));
}

void CudaDevice::copy_now(void* to, const void* from, uint64_t bytes) {
  use_gpu(index_);
  check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, cudaStreamPerThread), "start a copy");
  check_cuda(cudaStreamSynchronize(cudaStreamPerThread), "finish a copy");
}

device::Graph CudaDevice::capture(std::function<void()> work) {
  if (!graphs_) return work;
  cudaGraph_t graph = nullptr;
  check_cuda(cudaStreamBeginCapture(stream().use(), cudaStreamCaptureModeThreadLocal), "start capturing a graph");
  try {
    work();
  } catch (...) {
    if (cudaStreamEndCapture(stream().use(), &graph) == cudaSuccess) cudaGraphDestroy(graph);
    throw;
  }
  check_cuda(cudaStreamEndCapture(stream().use(), &graph), "capture a graph");
  cudaGraphExec_t instance = nullptr;
  const cudaError_t status = cudaGraphInstantiateWithFlags(&instance, graph, 0);
  cudaGraphDestroy(graph);
  check_cuda(status, "prepare a graph");
  return [owned = std::shared_ptr<std::remove_pointer_t<cudaGraphExec_t>>(instance, cudaGraphExecDestroy), this] {
    check_cuda(cudaGraphLaunch(owned.get(), stream().use()), "launch a graph");
  };
}

}  // namespace sluice::ops::cuda
