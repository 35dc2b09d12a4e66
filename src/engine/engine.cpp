#include "engine/engine.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "types/architecture.h"

namespace sluice::engine {
namespace {

// For pages that have yet to reach the disk. Container runtimes allow ten seconds after a stop signal.
constexpr std::chrono::seconds kLongestSaving{5};

void require(bool holds, const char* field, std::string_view rule) {
  if (!holds) throw InvalidInput(field, fmt::format("{} {}", field, rule));
}

void check_token(TokenId token, const char* field, int vocabulary) {
  if (token >= 0 && token < vocabulary) return;
  require(false, field, fmt::format("has token id {}, outside the vocabulary of {}", token, vocabulary));
}

void check_logits_params(const LogitsParams& params, int vocabulary) {
  for (const TokenId token : params.allowed_tokens) check_token(token, "allowed_token_ids", vocabulary);
  for (const std::vector<TokenId>& word : params.bad_words) {
    require(!word.empty(), "bad_words", "must not hold an empty word");
    for (const TokenId token : word) check_token(token, "bad_words", vocabulary);
  }
  require(params.logit_bias.size() <= kMaxBiasedTokens, "logit_bias",
          fmt::format("may name at most {} tokens", kMaxBiasedTokens));
  for (const auto& [token, bias] : params.logit_bias) {
    check_token(token, "logit_bias", vocabulary);
    require(std::isfinite(bias), "logit_bias", "must be finite");
  }
  require(std::isfinite(params.repetition_penalty) && params.repetition_penalty > 0, "repetition_penalty",
          "must be above 0");
  require(std::abs(params.frequency_penalty) <= 2, "frequency_penalty", "must be from -2 to 2");
  require(std::abs(params.presence_penalty) <= 2, "presence_penalty", "must be from -2 to 2");
}

// An adapter's pages are its own. A client's salt is UTF-8, and so never starts with this byte.
void salt_with_adapter(GenerationRequest& request) {
  if (!request.adapter) return;
  request.cache_salt = '\xFE' + to_hex(Digester().value(request.adapter->digest).text(request.cache_salt).finish());
}

}  // namespace

void check_request(const GenerationRequest& request, int window, int vocabulary) {
  require(!request.prompt.empty(), "prompt", "must not be empty");
  require(request.max_tokens >= 0, "max_tokens", "must not be negative");
  require(request.prompt.size() + (request.max_tokens > 0 ? 1 : 0) <= static_cast<size_t>(window), "prompt",
          fmt::format("has {} tokens, and the maximum context length is {} tokens", request.prompt.size(), window));
  const auto [lowest, highest] = std::ranges::minmax(request.prompt);
  check_token(lowest < 0 ? lowest : highest, "prompt", vocabulary);

  const SamplingParams& sampling = request.sampling;
  require(std::isfinite(sampling.temperature) && sampling.temperature >= 0, "temperature", "must be 0 or more");
  require(sampling.top_k >= 0, "top_k", "must not be negative");
  require(sampling.top_p >= 0 && sampling.top_p <= 1, "top_p", "must be from 0 to 1");
  require(sampling.min_p >= 0 && sampling.min_p <= 1, "min_p", "must be from 0 to 1");
  const auto check_count = [](std::optional<int> count, const char* field, int most) {
    require(!count || (*count >= 0 && *count <= most), field, fmt::format("must be from 0 to {}", most));
  };
  check_count(request.logprobs, "logprobs", kMaxTopLogprobs);
  check_count(request.prompt_logprobs, "prompt_logprobs", kMaxTopLogprobs);
  check_count(request.draft_depth, "draft_depth", kMaxDrafts);
  check_logits_params(request.logits_params, vocabulary);
}

Engine::Engine(std::shared_ptr<ops::Backend> backend, std::unique_ptr<model::Model> model,
               std::unique_ptr<CacheFolder> folder, std::vector<MemoryUse> memories,
               std::shared_ptr<ProcessGroup> group, std::chrono::milliseconds patience, DraftVerifier* verifier)
    : group_(std::move(group)),
      backend_(std::move(backend)),
      model_(std::move(model)),
      folder_(std::move(folder)),
      memories_(std::move(memories)),
      scheduler_(*model_, folder_ ? folder_->open_tier(model_->page_listener()) : nullptr, Scheduler::steady_time,
                 verifier),
      watchdog_([this] { return model_->pulse() + ended_transfers_; }, patience,
                [this](const std::string& cause) { end_job(cause); }),
      thread_([this] { run(); }) {
  if (group_) group_->job().on_failure([this](const std::string& cause) { watchdog_.fail(cause); });
}

Engine::~Engine() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
  if (group_) group_->job().on_failure({});
}

void Engine::end_job(const std::string& cause) {
  if (group_) group_->job().fail(cause);
}

std::string Engine::device() const {
  if (!group_) return backend_->description();
  return fmt::format("{} ranks, the first on {}", group_->job().ranks(), backend_->description());
}

void Engine::check(const GenerationRequest& request) const {
  check_request(request, window(), vocabulary());
  require(!request.routed_experts_start || (model_->limits().keeps_picks && *request.routed_experts_start >= 0),
          "routed_experts_prompt_start", "must not be negative, and needs --enable-return-routed-experts");
  if (request.media.empty()) return;
  if (model_->media() == nullptr) throw InvalidInput("media", "media needs a vision tower, and none is loaded");
  model_->media()->check(request.media, request.prompt);
}

std::optional<VisionInput> Engine::vision() const {
  return model_->media() == nullptr ? std::nullopt : std::optional(model_->media()->input());
}

RequestId Engine::next_id() {
  static std::atomic<RequestId> last = 0;
  return ++last;
}

RequestId Engine::submit(GenerationRequest request, Listener listener) {
  const RequestId id = next_id();
  submit_as(id, std::move(request), std::move(listener));
  return id;
}

void Engine::submit_as(RequestId id, GenerationRequest request, Listener listener) {
  check(request);
  salt_with_adapter(request);
  request.max_tokens = std::min(request.max_tokens, window() - static_cast<int>(request.prompt.size()));
  if (!request.draft_depth) request.draft_depth = model_->limits().draft_depth;
  if (const auto divergence = recent_prompts_.note(request.prompt, request.cache_salt)) {
    log_info(fmt::format("prefix cache: a prompt of {} tokens diverges at token {} from the closest earlier one, of {}",
                         request.prompt.size(), divergence->at, divergence->earlier_size));
  }
  Sequence sequence(id, std::move(request), hold_last_update(watchdog_.guard(std::move(listener))));
  const std::lock_guard lock(mutex_);
  arrivals_.push_back(std::move(sequence));
  wake_.notify_one();
}

Generator::Listener Engine::hold_last_update(Listener listener) {
  return [this, listener = std::move(listener)](GenerationUpdate update) {
    if (!update.finish) return listener(std::move(update));
    last_updates_.emplace_back(listener, std::move(update));
  };
}

void Engine::publish() {
  {
    const std::lock_guard lock(mutex_);
    stats_ = scheduler_.stats();
    ended_transfers_ = stats_.pages_from_host + stats_.pages_from_disk + stats_.pages_to_disk + stats_.disk_failures;
  }
  for (auto& [listener, update] : std::exchange(last_updates_, {})) listener(std::move(update));
}

void Engine::end_request(RequestId id, FinishReason reason) {
  const std::lock_guard lock(mutex_);
  cancellations_.emplace_back(id, reason);
  wake_.notify_one();
}

void Engine::between_iterations(const std::function<void()>& work) {
  std::unique_lock lock(mutex_);
  std::future<void> done = tasks_.emplace_back(work).get_future();
  wake_.notify_one();
  lock.unlock();
  done.get();
}

void Engine::set_frozen(bool frozen) {
  between_iterations([this, frozen] { frozen_ = frozen; });
}

void Engine::drop_preparations() {
  between_iterations([this] { scheduler_.drop_preparations(); });
}

Digest Engine::load_adapter(int slot, const std::string& source, int threads) {
  if (!group_) return adapters()->load(slot, source, threads);
  Digest digest{};
  between_iterations([&] {
    watchdog_.set_busy(false);  // a slow disk is no stall, and the ranks watch each other
    digest = group_->commands().load_adapter(*adapters(), slot, source, threads);
  });
  return digest;
}

void Engine::prepare(GenerationRequest request) {
  if (std::ssize(request.prompt) >= window() || request.prompt.size() < kBlockTokens) return;
  check(request);
  salt_with_adapter(request);
  recent_prompts_.note(request.prompt, request.cache_salt);
  Sequence sequence(next_id(), std::move(request), [](const GenerationUpdate&) {});
  const std::lock_guard lock(mutex_);
  preparations_.push_back(std::move(sequence));
  wake_.notify_one();
}

int Engine::concurrency(int tokens) const {
  const model::ModelLimits& limits = model_->limits();
  if (tokens > limits.window) return 0;
  return std::min(limits.sequences, limits.pages / ceil_div(std::max(tokens, 1), kBlockTokens));
}

std::string Engine::drafter() const {
  return std::string(model_->drafter() == nullptr ? "" : name_of(model_->drafter()->config().kind));
}

EngineStats Engine::stats() const {
  const ExpertCounters experts = model_->expert_counters();
  const std::lock_guard lock(mutex_);
  EngineStats stats = stats_;
  stats.experts = experts;
  stats.waiting += static_cast<int>(arrivals_.size());
  return stats;
}

std::optional<std::string> Engine::fault() const {
  const std::lock_guard lock(mutex_);
  return fault_ ? fault_ : watchdog_.fault();
}

bool Engine::collect() {
  std::unique_lock lock(mutex_);
  const bool has_work = !fault_ && !watchdog_.fault() && !frozen_ && !scheduler_.idle();
  watchdog_.set_busy(has_work);
  wake_.wait(lock, [&] {
    return has_work || stopping_ || !arrivals_.empty() || !preparations_.empty() || !cancellations_.empty() ||
           !tasks_.empty();
  });
  watchdog_.set_busy(true);
  std::vector<Sequence> arrivals = std::exchange(arrivals_, {});
  std::vector<Sequence> preparations = std::exchange(preparations_, {});
  const auto cancellations = std::exchange(cancellations_, {});
  std::vector<std::packaged_task<void()>> tasks = std::exchange(tasks_, {});
  stats_.waiting += static_cast<int>(arrivals.size());
  const bool stopping = stopping_;
  lock.unlock();  // listeners may call back
  for (Sequence& sequence : arrivals) scheduler_.add(std::move(sequence));
  for (Sequence& sequence : preparations) scheduler_.prepare(std::move(sequence));
  for (const auto& [id, reason] : cancellations) scheduler_.cancel(id, reason);
  if (!cancellations.empty()) attempt([this] { scheduler_.retire(); });
  for (std::packaged_task<void()>& task : tasks) task();
  if (!tasks.empty()) watchdog_.set_busy(true);
  return !stopping;
}

void Engine::run() {
  while (collect()) {
    attempt([this] {
      frozen_ ? scheduler_.retire() : scheduler_.run_iteration();
      if (folder_) folder_->save_heat_now_and_then(*model_);
    });
  }
  scheduler_.finish_all(FinishReason::kCancelled, {});
  publish();
  if (folder_) attempt([this] { save(); });
  if (sleeps_) attempt([this] { backend_->reserve(ops::kLeastOpLimits); });
  if (!group_) return;
  if (fault()) ranks::RankJob::await_exit();
  if (!sleeps_) return group_->commands().stop();
  watchdog_.set_busy(false);  // the ranks watch each other
  group_->commands().sleep();
}

void Engine::attempt(const std::function<void()>& work) {
  try {
    if (!fault()) work();
  } catch (const std::exception& error) {
    log_error(fmt::format("the engine has stopped: {}", error.what()));
    end_job(error.what());
    const std::lock_guard lock(mutex_);
    fault_ = error.what();
  }
  if (const auto error = fault()) scheduler_.finish_all(FinishReason::kError, *error);
  publish();
}

void Engine::save() {
  folder_->save_heat(*model_);
  const auto deadline = std::chrono::steady_clock::now() + kLongestSaving;
  while (!scheduler_.idle() && std::chrono::steady_clock::now() < deadline) scheduler_.run_iteration();
}

}  // namespace sluice::engine
