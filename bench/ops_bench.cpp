// Times each operation at the release's widths, on random values.
// Usage: ops_bench DEVICE[-portable] [REGEX]   runs the cases whose names hold a match

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <numeric>
#include <random>
#include <regex>
#include <string>
#include <vector>

#include "base/units.h"
#include "ops/drafting.h"
#include "ops/registry.h"
#include "ops/vision.h"
#include "platform/machine.h"

namespace sluice::ops {
namespace {

constexpr int kHidden = 6144;
constexpr int kExpertWidth = 3072;
constexpr int kExperts = 128;
constexpr int kPicks = 4;
constexpr int kKvHeads = 4;
constexpr int kKept = 16;
constexpr int kVocabulary = 200064;
constexpr int kMostDecodeRows = 32;
constexpr int kMaxBlocks = 1024;
constexpr HeadLayout kHeads{kKvHeads, true};
constexpr Swiglu kSwiglu{1.702F, 7};
constexpr uint64_t kPoolBytes = 4000 * kMiB;  // a layer's experts, and no more than Vulkan allocates at once
constexpr uint64_t kPagePoolBytes = 1152 * kMiB;

struct Cost {
  double bytes = 0;
  double flops = 0;
};

class OpsBench {
 public:
  OpsBench(std::unique_ptr<Backend> backend, const std::string& filter)
      : backend_(std::move(backend)),
        device_(backend_->device()),
        filter_(filter),
        prefill_rows_(device_.is_gpu() ? 8192 : 256),
        pool_(random_memory(kPoolBytes, 0x3F3F3F3F3F3F3F3F)),  // legal codes and scales in every format
        inputs_(random_memory(sizeof(Bf16) * prefill_rows_ * 2 * kHidden, 0x80FF80FF80FF80FF, 0x3F003F003F003F00)),
        outputs_(device_.allocate(sizeof(Bf16) * std::max(prefill_rows_, 1024) * kPicks * kHidden)) {
    backend_->reserve({prefill_rows_, kMostDecodeRows, kHidden, 2 * kHidden, kExpertWidth, kExperts, kPicks, kKvHeads,
                       kMaxBlocks, kVocabulary});
  }

  void run() {
    fmt::print("{}\n{:<48}{:>10}{:>9}{:>9}\n", backend_->description(), "case", "us", "GB/s", "TFLOP/s");
    for (const int rows : {1, 8, 16, kMostDecodeRows, prefill_rows_}) {
      linear("qkv", rows, {WeightFormat::kMxfp8, kHeads.width(), kHidden}, LinearOutput::kBf16);
      linear("attention output", rows, {WeightFormat::kMxfp8, kHidden, 8192}, LinearOutput::kBf16);
      linear("shared gate_up", rows, {WeightFormat::kMxfp8, 2 * kExpertWidth, kHidden}, LinearOutput::kSwiglu);
      linear("shared down", rows, {WeightFormat::kMxfp8, kHidden, kExpertWidth}, LinearOutput::kBf16);
      linear("router", rows, {WeightFormat::kBf16, router_rows(kExperts), kHidden}, LinearOutput::kFloat);
      if (rows <= kMostDecodeRows)
        linear("head", rows, {WeightFormat::kSplitBf16, kVocabulary, kHidden}, LinearOutput::kFloat);
      experts("experts", rows, WeightFormat::kNvfp4, WeightFormat::kNvfp4);
      gguf(rows);
      // The pool's least scales would slow a CPU with subnormals.
      if (!device_.is_gpu() || rows > kMostDecodeRows) continue;
      using enum WeightFormat;
      for (const WeightFormat format : {kMxfp4, kAffine3, kAffine4, kMxfp8, kFp8, kBf16})
        experts(fmt::format("{} experts", name_of(format)), rows, format, format);
    }
    for (const int rows : {1, kMostDecodeRows, prefill_rows_}) {
      add_norm(rows);
      parts(rows);
      attention(rows, rows == prefill_rows_ ? 8192 : 4096, CacheFormat::kBf16);
      for (const CacheFormat format : kCacheFormats) attention(rows, kMaxBlocks * kBlockTokens, format);
    }
    drafter("DSpark", 7, kKvHeads, 4096, 0);
    drafter("DFlash2", 8, 2 * kKvHeads, 2048, 32);
    tower(48);
    if (device_.is_gpu()) tower(144);
    sample("greedy", {});
    sample("top-p", {.temperature = 1, .top_p = 0.95F});
    sample("top-k and top-p", {.temperature = 1, .top_k = 40, .top_p = 0.95F});
    sample("20 log-probabilities", {.top_count = kMaxTopLogprobs});
  }

 private:
  static RowKind kind_of(int rows) { return rows <= kMostDecodeRows ? RowKind::kDecode : RowKind::kPrefill; }
  const Bf16* inputs() const { return reinterpret_cast<const Bf16*>(inputs_.get()); }
  Bf16* outputs() const { return reinterpret_cast<Bf16*>(outputs_.get()); }

  template <typename T>
  device::DeviceArray<T> upload(const std::vector<T>& values) {
    return {device_, values};
  }

  device::Buffer random_memory(uint64_t bytes, uint64_t random_bits, uint64_t set_bits = 0) {
    std::vector<uint64_t> piece(std::min(bytes, 61 * kMiB) / sizeof(uint64_t));
    for (uint64_t& word : piece) word = (random_() & random_bits) | set_bits;
    const uint64_t piece_bytes = piece.size() * sizeof(uint64_t);
    device::Buffer memory = device_.allocate(bytes);
    for (uint64_t done = 0; done < bytes; done += piece_bytes) {
      device_.copy_now(memory.get() + done, piece.data(), std::min(piece_bytes, bytes - done));
    }
    return memory;
  }

  // `queue` is given a number from 0 up, with which it takes other weights each time, so that none is found in a cache.
  void time(const std::string& name, int rows, Cost cost, const std::function<void(int)>& queue) {
    const std::string title = fmt::format("{}, {} rows", name, rows);
    if (!std::regex_search(title, filter_)) return;
    const int calls = kind_of(rows) == RowKind::kPrefill || cost.bytes > kGiB || !device_.is_gpu() ? 4 : 64;
    const device::Graph graph = device_.capture([&] {
      for (int call = 0; call < calls; ++call) queue(call);
    });
    std::vector<double> seconds(5);
    for (double& each : seconds) {
      const auto start = std::chrono::steady_clock::now();
      graph();
      device_.synchronize();
      each = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / calls;
    }
    std::ranges::sort(seconds);
    const double median = seconds[seconds.size() / 2];
    fmt::print("{:<48}{:>10.1f}{:>9.0f}{:>9.2f}\n", title, median * 1e6, cost.bytes / median / 1e9,
               cost.flops / median / 1e12);
  }

  void linear(const char* name, int rows, MatrixShape shape, LinearOutput output) {
    const double share_read = 1.0 * streamed_tile_bytes(shape.format) / tile_bytes(shape.format);
    const Cost cost{share_read * static_cast<double>(shape.bytes()), 2.0 * rows * shape.rows * shape.columns};
    time(fmt::format("linear {}", name), rows, cost, [&](int call) {
      const Matrix weights{shape, pool_.get() + call % (kPoolBytes / shape.bytes()) * shape.bytes()};
      backend_->linear(dense_linear(kind_of(rows), rows, inputs(), weights, outputs(), output, kSwiglu));
    });
  }

  // The types of UD-Q2_K_XL, and the commonest others.
  void gguf(int rows) {
    using enum WeightFormat;
    linear("GGUF Q5_K qkv", rows, {kQ5K, 9216, kHidden}, LinearOutput::kBf16);
    linear("GGUF Q5_K attention output", rows, {kQ5K, kHidden, 8192}, LinearOutput::kBf16);
    linear("GGUF Q5_K shared gate_up", rows, {kQ5K, 2 * kExpertWidth, kHidden}, LinearOutput::kSwiglu);
    linear("GGUF Q6_K shared down", rows, {kQ6K, kHidden, kExpertWidth}, LinearOutput::kBf16);
    linear("GGUF Q8_0 attention output", rows, {kQ80, kHidden, 8192}, LinearOutput::kBf16);
    if (rows <= kMostDecodeRows) linear("GGUF Q4_K head", rows, {kQ4K, kVocabulary, kHidden}, LinearOutput::kFloat);
    experts("experts GGUF IQ2_XS, IQ3_XXS", rows, kIq2Xs, kIq3Xxs);
    experts("experts GGUF IQ1_M, IQ2_XXS", rows, kIq1M, kIq2Xxs);
    experts("experts GGUF Q4_K, IQ4_XS", rows, kQ4K, kIq4Xs);
  }

  void experts(const std::string& name, int rows, WeightFormat gate_up, WeightFormat down) {
    const ExpertShape shape{{gate_up, 2 * kExpertWidth, kHidden}, {down, kHidden, kExpertWidth}};
    const size_t distinct = std::min<size_t>(kExperts, kPoolBytes / shape.bytes());
    std::vector<const std::byte*> places(2 * kExperts);
    for (size_t slot = 0; slot < places.size(); ++slot) places[slot] = pool_.get() + slot % distinct * shape.bytes();
    std::vector<int32_t> all(kExperts);
    std::iota(all.begin(), all.end(), 0);
    std::vector<int32_t> picked;
    for (int row = 0; row < rows; ++row) std::ranges::sample(all, std::back_inserter(picked), kPicks, random_);
    const auto used = std::ranges::count_if(all, [&](int expert) { return std::ranges::count(picked, expert) > 0; });
    const device::DeviceArray<const std::byte*> slots = upload(places);
    const device::DeviceArray<int32_t> picks = upload(picked);
    const Cost cost{static_cast<double>(used * shape.bytes()), 6.0 * rows * kPicks * kHidden * kExpertWidth};
    time(name, rows, cost, [&](int call) {
      backend_->expert_mlp({kind_of(rows), ExpertPart::kWhole, rows, inputs(), picks.data(), kPicks,
                            slots.data() + call * 7 % kExperts, kExperts, shape, kSwiglu, outputs()});
    });
  }

  void add_norm(int rows) {
    const device::DeviceArray<Bf16> residual = upload(std::vector<Bf16>(static_cast<size_t>(rows) * kHidden));
    const device::DeviceArray<float> weight = upload(std::vector<float>(kHidden, 0.1F));
    time("add_norm", rows, {8.0 * rows * kHidden}, [&](int) {
      backend_->add_norm({{residual.data(), rows, kHidden},
                          {inputs(), rows, kHidden},
                          {},
                          {},
                          weight.data(),
                          1e-6F,
                          {outputs(), rows, kHidden}});
    });
  }

  void parts(int rows) {
    const size_t bytes = sizeof(Bf16) * kHidden;
    time("add_parts of 2 ranks", rows, {3.0 * rows * bytes}, [&](int) {
      backend_->add_parts({.count = 2, .parts = {inputs(), 2, rows * kHidden}, .out = {outputs(), 1, rows * kHidden}});
    });
    const View<const Bf16> from{inputs(), rows, kHidden, 2 * kHidden};
    const View<Bf16> to{outputs(), rows, kHidden};
    time("copy_rows", rows, {2.0 * rows * bytes}, [&](int) { backend_->copy_rows({from.bytes(), to.bytes()}); });
  }

  // The rows end at position `context`. Decode rows each have a sequence of their own.
  void attention(int rows, int context, CacheFormat format) {
    const bool decode = kind_of(rows) == RowKind::kDecode;
    const size_t page_bytes = (2 * kKvHeads + 1) * plane_bytes(format);
    // Every format's pool takes the same bytes, and so gains no more from a cache. All values are finite.
    const size_t page_count = kPagePoolBytes / page_bytes;
    const device::Buffer pages = format == CacheFormat::kBf16
                                     ? random_memory(kPagePoolBytes, 0x80FF80FF80FF80FF, 0x3F003F003F003F00)
                                     : random_memory(kPagePoolBytes, 0x8F8F8F8F8F8F8F8F, 0x3030303030303030);
    std::vector<int64_t> page_offsets(2 * kMostDecodeRows * kMaxBlocks);
    for (int64_t& offset : page_offsets) offset = static_cast<int64_t>(random_() % page_count * page_bytes);
    std::vector<int32_t> row_positions(rows, context - 1);
    std::vector<int32_t> row_sequences(rows, 0);
    std::ranges::generate(decode ? row_sequences : row_positions,
                          [next = decode ? 0 : context - rows]() mutable { return next++; });
    const device::DeviceArray<int64_t> table = upload(page_offsets);
    const device::DeviceArray<int32_t> positions = upload(row_positions);
    const device::DeviceArray<int32_t> sequences = upload(row_sequences);
    const device::DeviceArray<int32_t> selection(device_, static_cast<size_t>(rows) * kKvHeads * kKept);
    const RowRun run{0, rows, context - rows, 0};
    const Rows where{kind_of(rows), rows, positions.data(), sequences.data(), {&run, decode ? 0U : 1U}};
    const auto cache = [&](int call) {
      return KvLayer{format, kKvHeads, pages.get(), table.data() + call * 509, kMaxBlocks};
    };
    const View<const Bf16> queries = kHeads.queries({inputs(), rows, kHeads.width()});
    const auto select = [&](int call) {
      backend_->select_blocks(
          {where, queries.columns(0, kKvHeads * kHeadWidth), cache(call), {kKept, 0, 1}, selection.data()});
    };
    select(0);
    const double keys = static_cast<double>(rows) * (decode ? context : context - rows / 2);
    const double bytes_per_head = decode ? head_code_bytes(format) + head_scale_bytes(format) : 0;
    const std::string place = fmt::format("at {}, {}", context, name_of(format));
    time("select_blocks " + place, rows, {keys * bytes_per_head, keys * 256 * kKvHeads}, select);
    const double attended = std::min(keys, 2048.0 * rows) * kKvHeads;
    time("attention " + place, rows, {attended * 2 * bytes_per_head, attended * 512 * 16},
         [&](int call) { backend_->attention({where, queries, cache(call), selection.data(), kKept, outputs()}); });
    device_.synchronize();
  }

  // For a square image of `side` patches.
  void tower(int side) {
    constexpr int kWidth = 1280;
    constexpr int kPatchValues = 3584;
    const int patches = side * side;
    const int rows = std::min(patches, prefill_rows_);
    const double bytes = sizeof(Bf16) * static_cast<double>(rows) * kWidth;
    PatchHeads heads{{1, side, side, 2}, kWidth / kPatchHeadWidth, kPatchHeadWidth, kWidth};
    const auto values = [&](size_t count) {
      return random_memory(sizeof(Bf16) * count, 0x80FF80FF80FF80FF, 0x3F003F003F003F00);
    };
    const device::Buffer queries = values(static_cast<size_t>(patches) * kWidth);
    const device::Buffer planes = values(heads.block_offset(heads.heads, 0));
    heads.queries = reinterpret_cast<Bf16*>(queries.get());
    heads.planes = reinterpret_cast<Bf16*>(planes.get());
    const device::DeviceArray<float> vector = upload(std::vector<float>(size_t{4} * kWidth, 0.1F));
    const device::DeviceArray<Rotation> rotations =
        upload(std::vector<Rotation>(static_cast<size_t>(side) * heads.axis_pairs(), {0.6F, 0.8F}));
    const auto* pixels = reinterpret_cast<const uint8_t*>(pool_.get());
    VisionOps& ops = backend_->vision();

    time("tower attention", patches, {0, 4.0 * patches * patches * kWidth},
         [&](int) { ops.attention({heads, 0, patches}); });
    time("tower patches", rows, {bytes * kPatchValues / kWidth}, [&](int) {
      ops.cut_patches({heads.grid, 0, rows, pixels, 1, 14, 2, {}, {1, 1, 1}, 3, outputs(), kPatchValues});
    });
    time("tower bias and GELU", rows, {8 * bytes},
         [&](int) { ops.add_bias({rows, 4 * kWidth, outputs(), vector.data(), true}); });
    time("tower heads", rows, {6 * bytes},
         [&](int) { ops.prepare_heads({heads, 0, rows, inputs(), vector.data(), rotations.data()}); });
    time("tower layer norm", rows, {4 * bytes}, [&](int) {
      ops.layer_norm({rows, kWidth, kWidth, heads.queries, inputs(), outputs(), vector.data(), vector.data(),
                      vector.data(), 1e-5F});
    });
    linear("tower up", rows, {WeightFormat::kBf16, 4 * kWidth, kWidth}, LinearOutput::kBf16);
    linear("tower down", rows, {WeightFormat::kBf16, kWidth, 4 * kWidth}, LinearOutput::kBf16);
  }

  // One block, after a full window. The pool's bytes are finite as bf16 and as floats.
  void drafter(const std::string& name, int rows, int kv_heads, int window, int best) {
    constexpr int kQueryHeads = 64;
    constexpr int kRank = 256;
    DraftOps& ops = backend_->draft_ops();
    std::vector<int32_t> numbers(window + rows);
    std::iota(numbers.begin(), numbers.end(), 0);
    const device::DeviceArray<int32_t> counting = upload(numbers);
    const device::DeviceArray<int32_t> zeros = upload(std::vector<int32_t>(rows));
    const device::DeviceArray<std::byte> scratch(device_, ops.attention_scratch_bytes(1, rows, kQueryHeads));
    const int32_t* positions = counting.data() + window;
    const int pages = window / kBlockTokens + 1;
    const size_t page_bytes = plane_bytes(CacheFormat::kBf16) * 2 * kv_heads;
    const device::Buffer planes = random_memory(8 * page_bytes * pages, 0x80FF80FF80FF80FF, 0x3F003F003F003F00);
    std::vector<int64_t> page_offsets(pages);
    std::ranges::generate(page_offsets, [&, page = 0]() mutable { return page++ * page_bytes; });
    const device::DeviceArray<int64_t> offsets = upload(page_offsets);
    const auto cache = [&](int call) {
      return KvLayer{CacheFormat::kBf16, kv_heads, planes.get() + page_bytes * pages * (call % 8), offsets.data(),
                     pages};
    };
    std::vector<float> values(static_cast<size_t>(rows) * kVocabulary);
    std::ranges::generate(values, [&] { return std::normal_distribution<float>(0, 2)(random_); });
    const device::DeviceArray<float> floats = upload(values);
    const device::DeviceArray<SampleRequest> request =
        upload(std::vector<SampleRequest>{{.temperature = 1, .top_p = 0.95F}});
    const device::DeviceArray<uint64_t> shortlists(device_, static_cast<size_t>(rows) * kShortlistSize);
    const device::DeviceArray<Draft> draft(device_, 1);
    const auto* table = reinterpret_cast<const Bf16*>(pool_.get());

    time(name + " tap", rows, {}, [&](int) { ops.keep_rows({rows, kHidden, inputs(), zeros.data(), outputs()}); });
    time(name + " heads", rows, {}, [&](int call) {
      ops.prepare_heads({rows,
                         positions,
                         zeros.data(),
                         kQueryHeads,
                         outputs(),
                         floats.data(),
                         floats.data(),
                         1e-6F,
                         best > 0 ? kHeadWidth : kRotaryWidth,
                         {},
                         cache(call)});
    });
    time(name + " attention", rows, {static_cast<double>(page_bytes) * pages}, [&](int call) {
      ops.attention({1, rows, positions, zeros.data(), kQueryHeads, inputs(), kQueryHeads * kHeadWidth, window,
                     cache(call), scratch.data(), outputs()});
    });
    time(name + " choice", rows, {}, [&](int call) {
      ops.choose_drafts({1, rows, rows - kMaxDrafts, zeros.data(), request.data(), floats.data(), kVocabulary,
                         kVocabulary, best, kRank, table, table + ptrdiff_t{call % 32} * kVocabulary * kRank, nullptr,
                         inputs(), kHidden, best > 0 ? nullptr : floats.data(), floats.data(), shortlists.data(),
                         draft.data()});
    });
    if (best == 0) return;
    time(name + " convolution", rows, {}, [&](int) {
      ops.convolve({rows, rows, kHidden, 16, inputs(), floats.data(), floats.data(), kHidden / 4, outputs()});
    });
  }

  void sample(const char* name, SampleRequest request) {
    std::vector<float> values(kVocabulary);
    std::ranges::generate(values, [&] { return std::normal_distribution<float>(0, 2)(random_); });
    std::vector<SampleRequest> draws(64);
    std::ranges::generate(draws, [&] { return ++request.position, request; });
    const device::DeviceArray<float> logits = upload(values);
    const device::DeviceArray<SampleRequest> requests = upload(draws);
    const device::DeviceArray<SampleResult> result(device_, 1);
    time(fmt::format("sample {}", name), 1, {}, [&](int call) {
      backend_->sample(
          {1, logits.data(), kVocabulary, kVocabulary, kVocabulary, requests.data() + call, result.data()});
    });
  }

  std::unique_ptr<Backend> backend_;
  device::Device& device_;
  std::regex filter_;
  int prefill_rows_;
  std::mt19937_64 random_{1};
  device::Buffer pool_;
  device::Buffer inputs_;
  device::Buffer outputs_;
};

}  // namespace
}  // namespace sluice::ops

int main(int argc, char** argv) {
  try {
    const std::string device = argc > 1 ? argv[1] : "";
    if (argc < 2 || argc > 3) throw std::invalid_argument("usage: ops_bench DEVICE[-portable] [REGEX]");
    auto backend = sluice::ops::open_backend(
        device.substr(0, device.find('-')),
        {.threads = sluice::platform::usable_cores(), .portable_kernels = device.ends_with("portable")});
    sluice::ops::OpsBench(std::move(backend), argc > 2 ? argv[2] : "").run();
    return 0;
  } catch (const std::exception& error) {
    std::fputs(error.what(), stderr);
    std::fputc('\n', stderr);
    return 1;
  }
}
