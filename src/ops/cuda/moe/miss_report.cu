// The device's side of ops/miss_report.h. Whatever the host may have written since the kernel began is read past every
// cache.

#include <climits>

#include "ops/cuda/launch.cuh"
#include "ops/cuda/ptx.cuh"

namespace sluice::ops::cuda {
namespace {

constexpr int kPostThreads = 256;
// These keep 256 KiB in flight, which fills the link. More would only queue before the other lanes' polls, and eight
// blocks with as much in flight are a fifth slower.
constexpr int kFetchBlocks = 32;
constexpr int kFetchThreads = 128;
constexpr int kCopyDepth = 4;
// With so few registers, several lanes' blocks take the place of only one of another lane's matmul.
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
constexpr int kFetchBlocksPerSm = 16;
#else
constexpr int kFetchBlocksPerSm = 12;  // RTX cards hold 1,536 threads on an SM
#endif
constexpr int kValuesPerChunk = sizeof(uint4) / sizeof(Bf16);

using Address = unsigned long long;

__device__ __forceinline__ Address* addresses(const std::byte** words) { return reinterpret_cast<Address*>(words); }

// These two may pass the thread's earlier writes, unless a fence lies between.
__device__ __forceinline__ void send_to_host(uint32_t& counter, uint32_t value) {
  asm volatile("st.relaxed.sys.u32 [%0], %1;" ::"l"(&counter), "r"(value) : "memory");
}

__device__ __forceinline__ void send_to_host(PostedPick& place, PostedPick pick) {
  const uint64_t word = uint64_t{pick.post} << 32 | static_cast<uint32_t>(pick.expert);
  asm volatile("st.relaxed.sys.u64 [%0], %1;" ::"l"(&place), "l"(word) : "memory");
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

// By `threads` threads, of which this is number `thread`. Loads past the end must be left out, not clamped: PCIe
// serializes reads of one address.
template <typename Load>
__device__ __forceinline__ void copy_chunks(void* to, const void* from, int chunks, int thread, int threads,
                                            Load load) {
#pragma unroll 1
  for (int first = thread; first < chunks; first += kCopyDepth * threads) {
    uint4 values[kCopyDepth];
#pragma unroll
    for (int i = 0; i < kCopyDepth; ++i) {
      if (first + i * threads < chunks) values[i] = load(static_cast<const uint4*>(from) + first + i * threads);
    }
#pragma unroll
    for (int i = 0; i < kCopyDepth; ++i) {
      if (first + i * threads < chunks) (static_cast<uint4*>(to) + first)[i * threads] = values[i];
    }
  }
}

__global__ void __launch_bounds__(kPostThreads) post_kernel(MissReportArgs args, bool input_settled) {
  __shared__ Address slots[kMaxExperts];
  const ExpertMlpArgs& work = args.work;
  const int picks = work.rows * work.picks_per_row;
  pdl_release();
  // Misses wait for this kernel, so all that does not need the picks is done beside the router. After a time-out the
  // host may still be reading the last post.
  const uint32_t post = __ldcg(&args.device.state->posts) + 1;
  const bool timed_out = __ldcg(&args.device.state->timed_out) != 0;
  const auto send_input = [&] {
    copy_chunks(args.host.input, work.input, work.rows * work.shape.hidden_width() / kValuesPerChunk, threadIdx.x,
                kPostThreads, [](const uint4* from) { return __ldcg(from); });
    if (threadIdx.x == 0) {
      args.host.signals->layer = args.layer;
      args.host.signals->rows = work.rows;
      args.host.signals->picks = picks;
      args.host.signals->swiglu = work.swiglu;
      args.host.signals->adapted = work.is_adapted();
    }
    __syncthreads();
    if (threadIdx.x == 0) __threadfence_system();
  };
  for (int expert = threadIdx.x; expert < work.experts; expert += kPostThreads) {
    slots[expert] = __ldcg(reinterpret_cast<const Address*>(work.slots) + expert);
  }
  if (input_settled && !timed_out) send_input();
  __syncthreads();
  pdl_wait_only();

  int32_t* hits = args.host.hits.row(args.layer);
  bool missed = false;
  for (int pick = threadIdx.x; pick < picks; pick += kPostThreads) {
    const int expert = work.picks[pick];
    missed |= expert < args.own_experts && slots[expert] == 0;
    hits[1 + pick] = expert;
  }
  missed = __syncthreads_or(missed) != 0;
  if (threadIdx.x == 0) args.device.state->asked = missed ? 1 : 0;
  if (!missed) {
    if (threadIdx.x == 0) {
      *hits = picks;
      send_to_host(args.host.signals->passed, args.layer + 1);
    }
    for (int i = threadIdx.x; i < ExpertPlan::size(work.experts); i += kPostThreads) {
      addresses(args.device.plan.words)[i] = i < work.experts ? slots[i] : 0;
    }
    return;
  }

  if (timed_out) return;
  if (!input_settled) send_input();
  __syncthreads();
  for (int pick = threadIdx.x; pick < picks; pick += kPostThreads) {
    send_to_host(args.host.posted_picks[pick], {work.picks[pick], post});
  }
  if (threadIdx.x != 0) return;
  args.device.state->posts = post;
  send_to_host(args.host.signals->posted, post);
}

// Block 0 alone calls `ask`, since PCIe serializes reads of one address, and the others wait for it.
template <typename Ask>
__device__ __forceinline__ void ask_from_first_block(const MissReportArgs& args, uint32_t& answered_post, Ask ask) {
  volatile uint32_t& answered = answered_post;
  const uint32_t post = __ldcg(&args.device.state->posts);
  if (blockIdx.x == 0) {
    ask();
    if (threadIdx.x == 0) answered = post;
    return;
  }
  while (threadIdx.x == 0 && answered != post) __nanosleep(200);
  __syncthreads();
}

// After a time-out the fetch goes ahead, and is not used.
__device__ __forceinline__ void await_turn(const MissReportArgs& args) {
  if (args.alone) return;
  ask_from_first_block(args, args.device.state->started, [&] { await_host(args, args.host.signals->started); });
}

// A lane that is alone fetches the first half of each down matrix beside its gated matmul, which its down matmul then
// waits for, and the second beside that. With other lanes, its waiting blocks would keep theirs off the GPU.
enum class Part { kAll, kFirstHalf, kSecondHalf };

// All the blocks together. Returns whether there was anything to fetch. Plain loads fill the link, so neither the copy
// engine nor bulk copies are quicker.
__device__ __forceinline__ bool fetch(const MissReportArgs& args, const Fetch* what, Part part, bool awaits_turn) {
  const Address* words = reinterpret_cast<const Address*>(what);
  const auto* from = reinterpret_cast<const uint4*>(__ldcg(words));
  auto* to = reinterpret_cast<uint4*>(__ldcg(words + 1));
  const auto chunks = static_cast<int>(__ldcg(words + 2) / sizeof(uint4));
  if (chunks == 0) return false;
  if (awaits_turn) await_turn(args);
  const int half = chunks / (2 * kFetchThreads) * kFetchThreads;
  const int first = part == Part::kSecondHalf ? half : 0;
  copy_chunks(to + first, from + first, (part == Part::kFirstHalf ? half : chunks) - first,
              blockIdx.x * kFetchThreads + threadIdx.x, kFetchBlocks * kFetchThreads,
              [](const uint4* chunk) { return load_streaming(chunk); });
  return true;
}

__device__ __forceinline__ void fetch_down_matrices(const MissReportArgs& args, Part part) {
#pragma unroll 1
  for (int index = 0; index < kMostSharedMisses; ++index) {
    if (!fetch(args, args.device.plan.fetched() + index, part, index == 0)) break;
  }
}

// The post is at least two kernels old, and so are the last readers of the plan and the staging slots. So the plan is
// received while the kernel before this one runs.
__global__ void __launch_bounds__(kFetchThreads, kFetchBlocksPerSm) receive_kernel(MissReportArgs args) {
  if (__ldcg(&args.device.state->asked) == 0) return pdl_release_then_wait();
  ask_from_first_block(args, args.device.state->planned, [&] {
    const bool answered = await_host(args, args.host.signals->planned);
    copy_chunks(args.device.plan.words, args.host.plan.words, ExpertPlan::size(args.work.experts) / 2, threadIdx.x,
                kFetchThreads, [&](const uint4* chunk) { return answered ? __ldcv(chunk) : uint4{}; });
    if (!answered) report_time_out(args);
    __threadfence();
    __syncthreads();
  });
  if (fetch(args, args.device.plan.promoted(), Part::kAll, true)) {
    __threadfence();  // the next kernels may read these weights before they wait
    __syncthreads();
  }
  pdl_release();
  if (args.alone) fetch_down_matrices(args, Part::kFirstHalf);
  pdl_wait_only();
}

// Columns [first, end) of a row, or to its end.
__device__ __forceinline__ void copy_row(Bf16* to, const Bf16* from, size_t row, int width, int first = 0,
                                         int end = INT_MAX) {
  const size_t start = row * width + first;
  copy_chunks(to + start, from + start, (min(end, width) - first) / kValuesPerChunk, threadIdx.x, kFetchThreads,
              [](const uint4* chunk) { return __ldcv(chunk); });
}

// Nothing else uses the plan's staging slots until this layer's down matmul, and the plan is several kernels
// old. So the fetch starts while the device's own experts finish, although it writes.
__global__ void __launch_bounds__(kFetchThreads, kFetchBlocksPerSm) collect_kernel(MissReportArgs args) {
  const ExpertMlpArgs& work = args.work;
  const ExpertPlan plan = args.device.plan;
  if (__ldcg(&args.device.state->asked) == 0) return pdl_release_then_wait();
  fetch_down_matrices(args, args.alone ? Part::kSecondHalf : Part::kAll);
  __threadfence();  // the down matmul may read these weights before it waits
  __syncthreads();
  pdl_wait_only();
  if (blockIdx.x == 0 && threadIdx.x == 0) __stwt(&args.host.signals->whole_done, __ldcg(&args.device.state->posts));

  // With other lanes, the next kernel is held back while this one waits, or its blocks would keep theirs off the GPU.
  if (args.alone) pdl_release();
  bool answered = false;
  // A pick's two rows have a block each, so that they cross the link together.
  for (int task = blockIdx.x; task < 2 * work.rows * work.picks_per_row; task += kFetchBlocks) {
    const int pick = task / 2;
    const int expert = __ldcg(work.picks + pick);
    if (expert >= args.own_experts || __ldcg(addresses(plan.whole()) + expert) != 0) continue;
    const bool shared = __ldcg(addresses(plan.down()) + expert) != 0;
    const bool divided = __ldcg(&plan.divided()->expert) == expert;
    const int first_inner = divided ? __ldcg(&plan.divided()->columns) : 0;
    const int end_out = !shared ? INT_MAX : divided ? __ldcg(&plan.divided()->end_skipped) : 0;
    const bool of_out = task % 2 == 0;
    if (of_out ? end_out == 0 : !shared && !work.is_adapted()) continue;
    if (!answered && !await_host(args, args.host.signals->finished)) return report_time_out(args);
    answered = true;
    pdl_release();
    if (of_out) {
      copy_row(work.out, args.host.out, pick, work.shape.hidden_width(), 0, end_out);
      continue;
    }
    if (work.is_adapted()) copy_row(work.inner, args.host.inner, pick, work.shape.inner_width());
    if (shared) copy_row(args.device.inner, args.host.inner, pick, work.shape.inner_width(), first_inner);
  }
}

}  // namespace

void post_picks(const Context& context, const MissReportArgs& args, bool input_settled) {
  launch(context, post_kernel, {1, kPostThreads}, args, input_settled);
}

void receive_plan(const Context& context, const MissReportArgs& args) {
  launch(context, receive_kernel, {kFetchBlocks, kFetchThreads}, args);
}

void collect_picks(const Context& context, const MissReportArgs& args) {
  launch(context, collect_kernel, {kFetchBlocks, kFetchThreads}, args);
}

}  // namespace sluice::ops::cuda
