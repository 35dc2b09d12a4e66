// Hopper's GEMM, for prefill. It is persistent and warp-specialized, with one thread block on each SM. A producer
// warpgroup fills a ring of shared-memory stages by TMA. Two consumer warpgroups dequantize the weights in registers
// and multiply them by the staged activations with wgmma, so one's MMAs run while the other dequantizes. Making them
// take turns by a barrier is 1 to 4% slower. Where the weights' blocks are even in number, two SMs make a cluster that
// shares its activations, and each multicasts half of them.
//
// wgmma needs the activations' columns in the order in which the lanes hold the weights', under a 128-byte swizzle. A
// first kernel writes them so, and gathers each expert's rows as it goes.

#include <algorithm>

#include "ops/cuda/hopper/ptx.cuh"
#include "ops/cuda/matmul/gemm_block.cuh"
#include "ops/cuda/matmul/input_grid.cuh"

namespace sluice::ops::cuda {
namespace {

constexpr int kThreads = (kGemmWarps + kWarpgroupWarps) * kWarpSize;
constexpr int kProducerRegisters = 40;
constexpr int kConsumerRegisters = 232;
constexpr int kBlockStrips = kGemmWarps * kStripsPerWarp;
constexpr int kActivationBytes = kGemmRows * kRowBytes;  // in a stage
constexpr int kRingBytes = 210 * 1024;
constexpr int kSwizzleWarps = 8;
constexpr int kSwizzleTiles = kWidthMultiple / kTileColumns;  // for each thread block
static_assert(registers_fit(kGemmWarps, kConsumerRegisters, kProducerRegisters), "an SM has too few registers");
static_assert(kRowBytes == 128 && kActivationBytes % kSwizzleAlignmentBytes == 0, "a row is one line of the swizzle");

// A block's swizzled activations are [tile][row][kRowBytes], for only as many rows as it has.
SLUICE_DEVICE size_t swizzled_offset(const GemmBlock& block, int tile) {
  return (static_cast<size_t>(block.first) * block.matrix.shape.tiles_per_strip() + tile * block.count) * kRowBytes;
}

// A warp moves a row of a tile, with a lane for each pair of values.
__global__ void __launch_bounds__(kSwizzleWarps* kWarpSize)
    swizzle_kernel(LinearArgs args, GroupedRows grouped, std::byte* swizzled) {
  constexpr int kRowsPerWarp = kGemmRows / kSwizzleWarps;
  static_assert(kRowsPerWarp % 8 == 0, "a warp's rows are whole periods of the swizzle");
  pdl_wait();
  const GemmBlock block(args, grouped, 0, blockIdx.y);
  if (block.count == 0) return;
  const int first_tile = blockIdx.x * kSwizzleTiles;
  const int lane_row = block.input_row(warp_index() * kRowsPerWarp + lane_index() % kRowsPerWarp);
  uint32_t pairs[kRowsPerWarp][kSwizzleTiles];
#pragma unroll
  for (int i = 0; i < kRowsPerWarp; ++i) {
    const size_t row = __shfl_sync(kWholeWarp, lane_row, i);
    const auto* from = reinterpret_cast<const uint32_t*>(args.input.row(row));
#pragma unroll
    for (int tile = 0; tile < kSwizzleTiles; ++tile)
      pairs[i][tile] = from[(first_tile + tile) * kWarpSize + lane_index()];
  }
  // Pair 8t + c of a tile is the c-th of those that the weights' lane t holds, so it goes to place t of chunk c.
#pragma unroll
  for (int i = 0; i < kRowsPerWarp; ++i) {
    const int row = warp_index() * kRowsPerWarp + i;
    if (row >= block.count) break;
    const int place = row * kRowBytes + ((lane_index() ^ i) % 8) * 16 + lane_index() / 8 * 4;
#pragma unroll
    for (int tile = 0; tile < kSwizzleTiles; ++tile) {
      *reinterpret_cast<uint32_t*>(swizzled + swizzled_offset(block, first_tile + tile) + place) = pairs[i][tile];
    }
  }
}

// The same for an expert's inputs, which are rounded to their grid on the way. A block takes a row, and writes it for
// each of its picks. A thread makes a chunk.
__global__ void __launch_bounds__(kGridThreads)
    round_and_swizzle_kernel(LinearArgs args, GroupedRows grouped, std::byte* swizzled) {
  struct Target {
    std::byte* row;  // in the first tile
    int tile_bytes;
    int swizzle;
  };
  __shared__ Target targets[kWarpSize];
  pdl_wait();
  const int picks = grouped.outputs_per_input;
  const int place = threadIdx.x < picks ? grouped.places[blockIdx.x * picks + threadIdx.x] : -1;
  if (threadIdx.x < picks) targets[threadIdx.x] = {};
  if (place >= 0) {
    const GemmBlock block(args, grouped, 0, place / kGemmRows);
    targets[threadIdx.x] = {swizzled + swizzled_offset(block, 0) + place % kGemmRows * kRowBytes,
                            block.count * kRowBytes, place % 8};
  }
  if (__syncthreads_or(place >= 0) == 0) return;

  const Bf16* row = args.input.row(blockIdx.x);
  const InputGrid grid = fit_grid(row, args.input.width);
  for (int index = threadIdx.x; index < args.input.width / GridChunk::kValues; index += kGridThreads) {
    const int tile = index / 8;
    const int own_chunk = index % 8;
    GridChunk chunk;
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      const uint32_t pair = reinterpret_cast<const uint32_t*>(row)[tile * kWarpSize + 8 * t + own_chunk];
      chunk.values[2 * t] = grid.rounded({static_cast<uint16_t>(pair)});
      chunk.values[2 * t + 1] = grid.rounded({static_cast<uint16_t>(pair >> 16)});
    }
    for (int pick = 0; pick < picks; ++pick) {
      const Target to = targets[pick];
      if (to.row != nullptr)
        reinterpret_cast<GridChunk*>(to.row + tile * to.tile_bytes)[own_chunk ^ to.swizzle] = chunk;
    }
  }
}

// A stage has some tiles of the activations, and then as many of each strip. Two halve the number of copies, where the
// ring still has three stages.
template <WeightFormat kFormat>
struct Ring {
  static constexpr int kStageTiles =
      3 * 2 * (kActivationBytes + kBlockStrips * tile_bytes(kFormat)) < kRingBytes ? kSwizzleTiles : 1;
  static constexpr int kCopies = kBlockStrips + kStageTiles;
  static constexpr int kStripBytes = kStageTiles * tile_bytes(kFormat);
  static constexpr int kStageBytes =
      kStageTiles * kActivationBytes + round_up(kBlockStrips * kStripBytes, kSwizzleAlignmentBytes);
  static constexpr int kStages = kRingBytes / kStageBytes;
  static_assert(kStages >= 2 && tile_bytes(kFormat) % 16 == 0, "TMA fills a spare stage, in units of 16 bytes");

  SLUICE_DEVICE std::byte* activations(int tile) const {
    return stages + stage * kStageBytes + tile * kActivationBytes;
  }
  SLUICE_DEVICE std::byte* weights(int strip) const { return activations(kStageTiles) + strip * kStripBytes; }
  SLUICE_DEVICE PhaseBarrier& full() const { return barriers[stage]; }
  SLUICE_DEVICE PhaseBarrier& empty() const { return barriers[kStages + stage]; }
  SLUICE_DEVICE void advance() {
    if (++stage < kStages) return;
    stage = 0;
    parity ^= 1;
  }

  std::byte* stages;
  PhaseBarrier* barriers;
  bool paired;  // a stage is then refilled once both of the cluster's blocks have used it
  int stage = 0;
  int parity = 0;
};

// A thread makes one of each stage's copies: a strip's tiles, or a tile of the activations. Rows past the block's last
// stay stale, and their sums are dropped.
template <WeightFormat kFormat>
SLUICE_DEVICE void produce_block(const GemmBlock& block, const std::byte* swizzled, int copy, Ring<kFormat>& ring) {
  constexpr int kStageTiles = Ring<kFormat>::kStageTiles;
  const bool takes_activations = copy >= kBlockStrips;
  const int strip = block.first_strip(copy / kStripsPerWarp) + copy % kStripsPerWarp;
  const std::byte* from = takes_activations ? swizzled + swizzled_offset(block, copy - kBlockStrips)
                                            : block.matrix.data + strip * strip_bytes<kFormat>(block.matrix.shape);
  const int tile_size =
      takes_activations ? block.count * kRowBytes : tile_bytes_of<kFormat>(block.matrix.shape.trellis_bits());
  const int bytes = takes_activations ? tile_size : kStageTiles * tile_size;
  for (int tile = 0; tile < block.matrix.shape.tiles_per_strip(); tile += kStageTiles, ring.advance()) {
    ring.empty().await(ring.parity ^ 1);
    ring.full().arrive_expecting(bytes);
    std::byte* to = takes_activations ? ring.activations(copy - kBlockStrips) : ring.weights(copy);
    if (takes_activations && ring.paired) {
      const int own_half = blockIdx.x % 2 * (bytes / 2);
      ring.full().start_multicast(to + own_half, from + tile * tile_size + own_half, bytes / 2);
    } else {
      ring.full().start_bulk_copy(to, from + tile * tile_size, bytes);
    }
  }
}

template <WeightFormat kFormat, int kQuarters>
SLUICE_DEVICE void consume_block(int tiles, int bits, Ring<kFormat>& ring, Sums& sums) {
  constexpr int kStageTiles = Ring<kFormat>::kStageTiles;
  constexpr int kTerms = WeightTile<kFormat>::kTerms;
  WeightTile<kFormat> packed[kStripsPerWarp];
  const auto load_tile = [&](int tile) {
    if (tile == 0) ring.full().await(ring.parity);
#pragma unroll
    for (int strip = 0; strip < kStripsPerWarp; ++strip) {
      packed[strip].template load<Memory::kShared>(
          ring.weights(warp_index() * kStripsPerWarp + strip) + tile * tile_bytes_of<kFormat>(bits), lane_index(),
          bits);
      packed[strip].unpack(lane_index(), bits);
    }
  };
  load_tile(0);
#pragma unroll 1
  for (int first = 0; first < tiles; first += kStageTiles) {
    const uint64_t activations = describe_swizzled_rows(ring.activations(0));
    PhaseBarrier& empty = ring.empty();
#pragma unroll
    for (int pass = 0; pass < kStageTiles * kTerms; ++pass) {
      const int tile = pass / kTerms;
      // 1. Dequantize a term of each strip and multiply it, while the MMAs of the one before it run.
#pragma unroll
      for (int strip = 0; strip < kStripsPerWarp; ++strip) {
        if (pass > 0) wgmma_wait<1>();  // there are registers for two strips' operands
        MmaLeft weights[4];
#pragma unroll
        for (int step = 0; step < 4; ++step) {
          weights[step] = packed[strip].operand(step, pass % kTerms);
          for (uint32_t& pair : weights[step].pairs) pin(pair);
        }
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < 4; ++step) {
          wgmma<kQuarters * kRowsPerQuarter, is_rotated(kFormat)>(
              sums[strip], weights[step], activations + tile * kActivationBytes / 16 + step * 2);
        }
        wgmma_commit();
      }
      // 2. Meanwhile load the next tile. BF16 weights are the MMAs' operands as they were loaded, so those must end
      // first.
      if constexpr (kFormat == WeightFormat::kBf16) wgmma_wait<0>();
      if (pass + 1 == kStageTiles * kTerms) {
        ring.advance();
        if (first + kStageTiles < tiles) load_tile(0);
      } else if ((pass + 1) % kTerms == 0) {
        load_tile(tile + 1);
      }
    }
    // 3. Hand the stage back. With MMAs in flight across the loop's end, the compiler would serialize them all.
    // An arrival orders only its own thread's reads of the weights. The other block writes only activations here, which
    // the warp's MMAs have read as one.
    wgmma_wait<0>();
    empty.arrive();
    if (lane_index() == 0 && ring.paired) empty.arrive_in(1 - blockIdx.x % 2);
  }
#pragma unroll
  for (int i = 0; i < kStripsPerWarp * kGemmRows / 2; ++i) pin(sums[i / 64][i / 4 % 16][i % 4]);
}

template <WeightFormat kFormat>
__global__ void __launch_bounds__(kThreads, 1)
    gemm_kernel(LinearArgs args, GroupedRows grouped, dim3 blocks, bool paired, const std::byte* swizzled) {
  // 1. Lay out shared memory. A stage is full after each copy, and empty after each consumer and each of the other
  // block's consumer warps.
  extern __shared__ std::byte shared[];
  __shared__ PhaseBarrier barriers[2 * Ring<kFormat>::kStages];
  Ring<kFormat> ring{shared + (-shared_address(shared) % kSwizzleAlignmentBytes), barriers, paired};
  if (threadIdx.x < 2 * ring.kStages)
    barriers[threadIdx.x].init(threadIdx.x < ring.kStages ? ring.kCopies : (kWarpSize + (paired ? 1 : 0)) * kGemmWarps);
  sync_cluster();
  pdl_wait();

  // 2. Both roles walk the same blocks of the output.
  const auto for_each_block = [&](auto use) {
    for (int index = blockIdx.x; index < blocks.x * blocks.y; index += gridDim.x) {
      const GemmBlock block(args, grouped, index % blocks.x, index / blocks.x);
      if (block.count == 0) break;  // the groups in use come first
      use(block);
    }
  };
  if (warp_index() >= kGemmWarps) {
    give_up_registers<kProducerRegisters>();
    // A warp starts its lanes' copies one by one, which for all of them would take longer than a tile's MMAs.
    const int copy = lane_index() * kWarpgroupWarps + warp_index() - kGemmWarps;
    if (copy < ring.kCopies)
      for_each_block([&](const GemmBlock& block) { produce_block(block, swizzled, copy, ring); });
  } else {
    claim_registers<kConsumerRegisters>();
    for_each_block([&](const GemmBlock& block) {
      Sums sums = {};
      with_quarters(block, [&](auto quarters) {
        consume_block<kFormat, decltype(quarters)::value>(block.matrix.shape.tiles_per_strip(),
                                                          block.matrix.shape.trellis_bits(), ring, sums);
      });
      store_block<kFormat>(args, block, warp_index(), sums);
    });
    sync_cluster();  // the other block's consumers may still arrive on this one's barriers
  }
}

template <WeightFormat kFormat>
void multiply_swizzled(const Context& context, const LinearArgs& args, const GroupedRows& grouped) {
  const dim3 blocks = gemm_blocks(args, grouped);
  const int resident = std::min<int>(blocks.x * blocks.y, context.multiprocessors);
  const bool paired = blocks.x % 2 == 0 && resident % 2 == 0;
  launch(context, gemm_kernel<kFormat>,
         {dim3(resident), kThreads, {kRingBytes + kSwizzleAlignmentBytes, kHopperSharedBytes}, paired ? 2U : 1U}, args,
         grouped, blocks, paired, context.gemm_scratch);
}

}  // namespace

size_t hopper_gemm_scratch(const OpLimits& limits) {
  const size_t picks = static_cast<size_t>(std::max(limits.prefill_rows, limits.decode_rows)) * limits.picks_per_row;
  return sizeof(Bf16) * std::max({static_cast<size_t>(limits.prefill_rows) * limits.widest_input,
                                  static_cast<size_t>(limits.prefill_inputs),
                                  picks * std::max(limits.hidden_width, limits.expert_width)});
}

void hopper_gemm(const Context& context, const LinearArgs& args, const GroupedRows& grouped) {
  const dim3 blocks = gemm_blocks(args, grouped);
  launch(context, swizzle_kernel,
         {dim3(args.weights.shape.tiles_per_strip() / kSwizzleTiles, blocks.y), kSwizzleWarps * kWarpSize}, args,
         grouped, context.gemm_scratch);
  with_format(args.weights.shape.format,
              [&](auto format) { multiply_swizzled<decltype(format)::value>(context, args, grouped); });
}

void hopper_gemm_on_grid(const Context& context, const LinearArgs& args, const GroupedRows& grouped, Bf16* /*spare*/) {
  launch(context, round_and_swizzle_kernel, {dim3(args.input.rows), kGridThreads}, args, grouped, context.gemm_scratch);
  multiply_swizzled<WeightFormat::kNvfp4>(context, args, grouped);
}

}  // namespace sluice::ops::cuda
