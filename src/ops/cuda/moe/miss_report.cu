// The device's side of ops/miss_report.h. Whatever the host may have written since the kernel began is read past every
// cache.

#include "ops/cuda/launch.cuh"
#include "ops/cuda/ptx.cuh"

namespace sluice::ops::cuda {
namespace {

constexpr int kPostThreads = 1024;
constexpr int kPlanThreads = 288;  // one address each, for 128 experts
constexpr int kCollectBlocks = 32;
constexpr int kCollectThreads = 512;
// These keep 256 KiB in flight, which fills the link. More would only queue before the other lanes' polls.
constexpr int kFetchThreads = 128;
constexpr int kFetchDepth = 4;
constexpr int kValuesPerChunk = sizeof(uint4) / sizeof(Bf16);

using Address = unsigned long long;

__device__ __forceinline__ Address* addresses(const std::byte** words) { return reinterpret_cast<Address*>(words); }

__device__ __forceinline__ void send_to_host(uint32_t& counter, uint32_t value) {
  asm volatile("st.release.sys.u32 [%0], %1;" ::"l"(&counter), "r"(value) : "memory");
}

__device__ __forceinline__ uint32_t read_from_host(const uint32_t& counter) {
  uint32_t value;
  asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(value) : "l"(&counter) : "memory");
  return value;
}

__device__ __forceinline__ uint64_t nanoseconds() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// Called by a whole block. Returns whether the host answered the latest post in time.
__device__ __forceinline__ bool await_host(const MissReportArgs& args, const uint32_t& counter) {
  bool late = false;
  if (threadIdx.x == 0) {
    const uint32_t post = __ldcg(&args.device.state->posts);
    const uint64_t start = nanoseconds();
    late = __ldcg(&args.device.state->timed_out) != 0;
    while (!late && read_from_host(counter) != post) {
      late = static_cast<int64_t>(nanoseconds() - start) > static_cast<int64_t>(args.timeout_ns);
    }
  }
  return __syncthreads_or(late) == 0;
}

__device__ __forceinline__ void report_time_out(const MissReportArgs& args) {
  if (threadIdx.x != 0) return;
  args.device.state->timed_out = 1;
  send_to_host(args.host.signals->timed_out, 1);
}

__global__ void __launch_bounds__(kPostThreads) post_kernel(MissReportArgs args) {
  const ExpertMlpArgs& work = args.work;
  pdl_release_then_wait();
  // After a time-out the host may still be reading the last post.
  if (__ldcg(&args.device.state->timed_out) != 0) return;
  for (int chunk = threadIdx.x; chunk < work.rows * work.shape.hidden_width() / kValuesPerChunk;
       chunk += kPostThreads) {
    reinterpret_cast<uint4*>(args.host.input)[chunk] = reinterpret_cast<const uint4*>(work.input)[chunk];
  }
  for (int pick = threadIdx.x; pick < work.rows * work.picks_per_row; pick += kPostThreads) {
    args.host.picks[pick] = work.picks[pick];
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  args.host.signals->layer = args.layer;
  args.host.signals->rows = work.rows;
  args.host.signals->swiglu = work.swiglu;
  args.host.signals->adapted = work.is_adapted();
  const uint32_t post = __ldcg(&args.device.state->posts) + 1;
  args.device.state->posts = post;
  send_to_host(args.host.signals->posted, post);
}

// The post is at least two kernels old, so both trips over the link are made while the kernel before this one runs.
__global__ void __launch_bounds__(kPlanThreads) receive_kernel(MissReportArgs args) {
  __shared__ Address plan[ExpertPlan::size(kMaxExperts)];
  const int size = ExpertPlan::size(args.work.experts);
  const bool answered = await_host(args, args.host.signals->planned);
  for (int i = threadIdx.x; i < size; i += kPlanThreads) {
    plan[i] = answered ? __ldcv(addresses(args.host.plan.words) + i) : 0;
  }
  pdl_wait();
  for (int i = threadIdx.x; i < size; i += kPlanThreads) addresses(args.device.plan.words)[i] = plan[i];
  if (!answered) report_time_out(args);
}

// All the blocks together. Loads past the end must be left out, not clamped: PCIe serializes reads of one address.
__device__ __forceinline__ void fetch(uint4* to, const uint4* from, int chunks) {
  constexpr int kThreads = kCollectBlocks * kFetchThreads;
  if (threadIdx.x >= kFetchThreads) return;
  for (int first = blockIdx.x * kFetchThreads + threadIdx.x; first < chunks; first += kFetchDepth * kThreads) {
    uint4 values[kFetchDepth];
#pragma unroll
    for (int i = 0; i < kFetchDepth; ++i) {
      if (first + i * kThreads < chunks) values[i] = load_streaming(from + first + i * kThreads);
    }
#pragma unroll
    for (int i = 0; i < kFetchDepth; ++i) {
      if (first + i * kThreads < chunks) to[first + i * kThreads] = values[i];
    }
  }
}

// Block 0 alone asks the host, for the same reason. After a time-out the fetch goes ahead, and is not used.
__device__ __forceinline__ void await_turn(const MissReportArgs& args) {
  volatile uint32_t& started = args.device.state->started;
  const uint32_t post = __ldcg(&args.device.state->posts);
  if (blockIdx.x == 0) {
    await_host(args, args.host.signals->started);
    if (threadIdx.x == 0) started = post;
    return;
  }
  while (threadIdx.x == 0 && started != post) __nanosleep(200);
  __syncthreads();
}

__device__ __forceinline__ void copy_row(Bf16* to, const Bf16* from, size_t row, int width) {
  for (int chunk = threadIdx.x; chunk < width / kValuesPerChunk; chunk += kCollectThreads) {
    reinterpret_cast<uint4*>(to + row * width)[chunk] =
        __ldcv(reinterpret_cast<const uint4*>(from + row * width) + chunk);
  }
}

// Nothing reads the staging slots between the last layer's down matmul and this one's, and the plan is several kernels
// old. So the fetch starts while the device's own experts finish, although it writes.
__global__ void __launch_bounds__(kCollectThreads) collect_kernel(MissReportArgs args, size_t down_bytes) {
  const ExpertMlpArgs& work = args.work;
  const ExpertPlan plan = args.device.plan;
  for (int staging_slot = 0; staging_slot < kStagingSlots; ++staging_slot) {
    const Address from = __ldcg(addresses(plan.fetched()) + staging_slot);
    if (from == 0) break;
    if (staging_slot == 0) await_turn(args);
    fetch(reinterpret_cast<uint4*>(args.device.staging_slots + staging_slot * down_bytes),
          reinterpret_cast<const uint4*>(from), static_cast<int>(down_bytes / sizeof(uint4)));
  }
  pdl_wait_only();

  // The next kernel is held back while this one waits, or its blocks would keep the other lane's off the GPU.
  bool answered = false;
  for (int pick = blockIdx.x; pick < work.rows * work.picks_per_row; pick += kCollectBlocks) {
    const int expert = __ldcg(work.picks + pick);
    if (__ldcg(addresses(plan.whole()) + expert) != 0) continue;
    if (!answered && !await_host(args, args.host.signals->finished)) return report_time_out(args);
    answered = true;
    pdl_release();
    if (work.is_adapted()) copy_row(work.inner, args.host.inner, pick, work.shape.inner_width());
    if (__ldcg(addresses(plan.down()) + expert) != 0) {
      copy_row(args.device.inner, args.host.inner, pick, work.shape.inner_width());
    } else {
      copy_row(work.out, args.host.out, pick, work.shape.hidden_width());
    }
  }
}

}  // namespace

void post_picks(const Context& context, const MissReportArgs& args) {
  launch(context, post_kernel, {1, kPostThreads}, args);
}

void receive_plan(const Context& context, const MissReportArgs& args) {
  launch(context, receive_kernel, {1, kPlanThreads}, args);
}

void collect_picks(const Context& context, const MissReportArgs& args) {
  launch(context, collect_kernel, {kCollectBlocks, kCollectThreads}, args, args.work.shape.down.bytes());
}

}  // namespace sluice::ops::cuda
