#pragma once

#include <limits>
#include <map>
#include <span>

#include "model/decoder.h"
#include "model/head.h"

namespace sluice {

struct ModelLimits {
  int prompt_rows = 0;  // in one pass
  int reply_rows = 0;   // in one step; also the most rows sampled at once
  int sequences = 0;
  int window = 0;
  int pages = 0;
  int candidates = 0;  // only ids below this are sampled
  CacheFormat cache_format = CacheFormat::kBf16;
  int host_pages = 0;                                // for cached pages that have left the device
  int idle_pages = std::numeric_limits<int>::max();  // the most cached pages that stay on the device unused
};

// A loaded model and its cache, run a batch at a time. One prompt pass may be under way while reply steps run. The
// caller takes, claims and maps a row's page before running the row.
class Model {
 public:
  static PageLayout page_layout(const ModelConfig& config, CacheFormat format);
  // All but the weights and the pages.
  static uint64_t scratch_bytes(const Backend& backend, const ModelConfig& config, const ModelLimits& limits);

  Model(Backend& backend, const Checkpoint& checkpoint, const ModelLimits& limits, int threads,
        const Progress& progress);

  const ModelConfig& config() const { return config_; }
  const ModelLimits& limits() const { return limits_; }
  KvCache& cache() { return cache_; }
  // Makes the memory below cache().pages_spanned() the pages' own. It must come between taking a page and using it.
  void claim_pages() {}

  // Runs reply rows through the whole model, with a request for each, and waits. A step of each size is recorded once,
  // up to its logits, and then replayed. The results last until the next call that samples.
  std::span<const SampleResult> step(std::span<const TokenRun> runs, std::span<const SampleRequest> requests,
                                     const AdjustmentSource& adjustments = {});

  void begin_prompt(std::span<const TokenRun> runs);
  // Queues up to `layers` more layers. After the last it waits, and returns true.
  bool advance_prompt(int layers);
  // Samples some rows of the finished pass.
  std::span<const SampleResult> sample_prompt(std::span<const int32_t> rows, std::span<const SampleRequest> requests,
                                              const AdjustmentSource& adjustments = {});

  // Waits for what was queued. The pages of an unfinished pass may then be released.
  void wait() { backend_.device().synchronize(); }

 private:
  Backend& backend_;
  ModelConfig config_;
  ModelLimits limits_;
  Weights weights_;
  Buffer pages_;
  KvCache cache_;
  Decoder decoder_;
  Head head_;
  Pass prompt_;
  int next_prompt_layer_ = 0;
  Pass reply_;
  std::map<int, Replay> steps_;  // by rows
};

}  // namespace sluice
