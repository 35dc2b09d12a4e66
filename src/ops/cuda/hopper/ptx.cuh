#pragma once

// Hopper's own instructions (sm_90a), by name: mbarriers, TMA bulk copies, setmaxnreg and wgmma.

#include "ops/cuda/ptx.cuh"

namespace sluice::ops::cuda {

inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kSwizzleAlignmentBytes = 1024;

// Whether an SM's 65,536 registers hold these consumer warps and one producer warpgroup.
constexpr bool registers_fit(int consumer_warps, int consumer_registers, int producer_registers) {
  return 32 * (consumer_warps * consumer_registers + kWarpgroupWarps * producer_registers) <= 65536;
}

// An mbarrier. It passes from one phase to the next when the expected arrivals and TMA bytes are in.
class PhaseBarrier {
 public:
  SLUICE_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  SLUICE_DEVICE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }
  // On the barrier at this place in one of the cluster's blocks.
  SLUICE_DEVICE void arrive_in(int block) {
    asm volatile(
        "{ .reg .b32 theirs;\n"
        "mapa.shared::cluster.u32 theirs, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [theirs]; }" ::"r"(address()),
        "r"(block)
        : "memory");
  }
  SLUICE_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }
  // Waits for the end of a phase of this parity. A new barrier has just ended one of parity 1.
  SLUICE_DEVICE void await(int parity) {
    asm volatile(
        "{ .reg .pred ended;\n"
        "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "@!ended bra AGAIN; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }
  // Addresses and size are multiples of 16.
  SLUICE_DEVICE void start_bulk_copy(std::byte* to, const std::byte* from, int bytes) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                     shared_address(to)),
                 "l"(from), "r"(bytes), "r"(address())
                 : "memory");
  }
  // The same copy for both blocks of a cluster, whose barriers each count its bytes.
  SLUICE_DEVICE void start_multicast(std::byte* to, const std::byte* from, int bytes) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], "
        "%4;" ::"r"(shared_address(to)),
        "l"(from), "r"(bytes), "r"(address()), "h"(uint16_t{3})
        : "memory");
  }

 private:
  SLUICE_DEVICE uint32_t address() const { return shared_address(&state_); }
  uint64_t state_;
};

// __syncthreads() for a cluster. A thread that has exited counts as arrived.
SLUICE_DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }

template <int kRegisters>
SLUICE_DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
SLUICE_DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// A wgmma descriptor for aligned rows of 128 bytes, in which 16-byte chunk c of row r is at place c ^ (r % 8). Adding n
// to the descriptor moves its start on by 16n bytes.
SLUICE_DEVICE uint64_t describe_swizzled_rows(const std::byte* rows) {
  return (shared_address(rows) & 0x3FFFF) >> 4 | uint64_t{1} << 16 | uint64_t{1024 >> 4} << 32 | uint64_t{1} << 62;
}

// The compiler does not know that wgmma is asynchronous. These keep work on a register on its side of a fence or wait.
SLUICE_DEVICE void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }
SLUICE_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }

SLUICE_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
SLUICE_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kGroupsLeft>
SLUICE_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kGroupsLeft) : "memory");
}

#define SLUICE_SUMS_4(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define SLUICE_SUMS_16(i) SLUICE_SUMS_4(i), SLUICE_SUMS_4(i + 1), SLUICE_SUMS_4(i + 2), SLUICE_SUMS_4(i + 3)
#define SLUICE_PLACES_1 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define SLUICE_PLACES_2 SLUICE_PLACES_1 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define SLUICE_PLACES_3 SLUICE_PLACES_2 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define SLUICE_PLACES_4 SLUICE_PLACES_3 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define SLUICE_WGMMA_ADDING(adds, types, rows, places, operands, ...)                                          \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #rows "k16.f32." types " {" places "}, " operands ", " adds \
               ", 1, 1, 0;"                                                                                    \
               : __VA_ARGS__                                                                                   \
               : "r"(left.pairs[0]), "r"(left.pairs[1]), "r"(left.pairs[2]), "r"(left.pairs[3]), "l"(right))
#define SLUICE_WGMMA_OF(...) SLUICE_WGMMA_ADDING("1", __VA_ARGS__)
#define SLUICE_WGMMA(...)                             \
  if constexpr (!kAdds) {                             \
    SLUICE_WGMMA_ADDING("0", "f16.f16", __VA_ARGS__); \
  } else if constexpr (kF16) {                        \
    SLUICE_WGMMA_OF("f16.f16", __VA_ARGS__);          \
  } else {                                            \
    SLUICE_WGMMA_OF("bf16.bf16", __VA_ARGS__);        \
  }

// A warpgroup starts what mma() does, for each eight of the kRows rows that the descriptor `right` points to. Unless
// kAdds, the sums start from zero.
template <int kRows, bool kF16 = false, bool kAdds = true>
  requires(kAdds || kF16)
SLUICE_DEVICE void wgmma(float (&sums)[16][4], const MmaLeft& left, uint64_t right) {
  if constexpr (kRows == 32) {
    SLUICE_WGMMA(32, SLUICE_PLACES_1, "{%16,%17,%18,%19}, %20", SLUICE_SUMS_16(0));
  } else if constexpr (kRows == 64) {
    SLUICE_WGMMA(64, SLUICE_PLACES_2, "{%32,%33,%34,%35}, %36", SLUICE_SUMS_16(0), SLUICE_SUMS_16(4));
  } else if constexpr (kRows == 96) {
    SLUICE_WGMMA(96, SLUICE_PLACES_3, "{%48,%49,%50,%51}, %52", SLUICE_SUMS_16(0), SLUICE_SUMS_16(4),
                 SLUICE_SUMS_16(8));
  } else {
    static_assert(kRows == 128, "the operand lists are written out for whole quarters of 128 rows");
    SLUICE_WGMMA(128, SLUICE_PLACES_4, "{%64,%65,%66,%67}, %68", SLUICE_SUMS_16(0), SLUICE_SUMS_16(4),
                 SLUICE_SUMS_16(8), SLUICE_SUMS_16(12));
  }
}

}  // namespace sluice::ops::cuda
