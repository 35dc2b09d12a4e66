#include "cli/bench_runs.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "base/fail.h"
#include "cli/stop_signal.h"

namespace sluice {
namespace {

using Clock = std::chrono::steady_clock;

GenerationRequest random_request(const Generator& generator, SamplingParams sampling, int prompt_tokens, int stream) {
  sampling.seed += stream;
  GenerationRequest request{.sampling = sampling, .max_tokens = generator.window()};
  const uint64_t key = mix64(sampling.seed + 1);
  for (int index = 0; index < prompt_tokens; ++index) {
    request.prompt.push_back(static_cast<TokenId>(mix64(key + index) % generator.vocabulary()));
  }
  return request;
}

// Notes when each stream's tokens arrive, until all have had `enough` since the last one warmed up.
class Arrivals {
 public:
  Arrivals(int streams, int warm_up, int enough) : counts_(streams), warm_up_(warm_up), enough_(enough) {}

  void note(int stream, const GenerationUpdate& update) {
    const Clock::time_point now = Clock::now();
    const std::lock_guard lock(mutex_);
    if (end_ || failure_) return;
    counts_[stream] += static_cast<int>(update.tokens.size());
    if (start_) {
      timed_ += static_cast<int64_t>(update.tokens.size());
    } else if (std::ranges::min(counts_) >= warm_up_) {
      start_ = now;
    }
    if (start_ && timed_ >= int64_t{enough_} * static_cast<int64_t>(counts_.size())) {
      end_ = now;
    } else if (update.finish) {
      failure_ =
          update.error.empty() ? "a stream filled the window while others began; raise --max-model-len" : update.error;
    }
    if (end_ || failure_) done_.notify_one();
  }

  struct Timing {
    Clock::time_point start, end;
    int64_t tokens;
  };

  Timing wait() {
    std::unique_lock lock(mutex_);
    while (!done_.wait_for(lock, std::chrono::milliseconds(100), [&] { return end_ || failure_; })) throw_if_stopped();
    if (failure_) fail("the benchmark failed: {}", *failure_);
    return {*start_, *end_, timed_};
  }

 private:
  std::mutex mutex_;
  std::condition_variable done_;
  std::vector<int> counts_;
  int warm_up_;
  int enough_;
  int64_t timed_ = 0;
  std::optional<Clock::time_point> start_, end_;
  std::optional<std::string> failure_;
};

double rate(int64_t tokens, Clock::duration time) {
  return static_cast<double>(tokens) / std::chrono::duration<double>(time).count();
}

}  // namespace

double time_prefill(Generator& generator, const SamplingParams& sampling, int prompt_tokens) {
  GenerationRequest request = random_request(generator, sampling, prompt_tokens, 0);
  request.max_tokens = 1;
  const auto arrivals = std::make_shared<Arrivals>(1, 1, 0);
  const Clock::time_point submitted = Clock::now();
  generator.submit(std::move(request), [arrivals](const GenerationUpdate& update) { arrivals->note(0, update); });
  return rate(prompt_tokens, arrivals->wait().end - submitted);
}

double time_decode(Generator& generator, const SamplingParams& sampling, const DecodeRun& run) {
  const auto arrivals = std::make_shared<Arrivals>(run.streams, kWarmUpTokens, run.timed_tokens);
  std::vector<RequestId> requests(run.streams);
  for (int stream = 0; stream < run.streams; ++stream) {
    requests[stream] =
        generator.submit(random_request(generator, sampling, run.context_tokens, stream),
                         [arrivals, stream](const GenerationUpdate& update) { arrivals->note(stream, update); });
  }
  const Arrivals::Timing timing = arrivals->wait();
  for (const RequestId id : requests) generator.cancel(id);
  return rate(timing.tokens, timing.end - timing.start);
}

}  // namespace sluice
