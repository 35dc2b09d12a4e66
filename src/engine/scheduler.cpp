#include "engine/scheduler.h"

#include <algorithm>
#include <chrono>
#include <numeric>
#include <utility>

namespace sluice {
namespace {

// A turn's prompt work, in layers of a full pass. A shorter pass runs as many more layers.
constexpr int kFullLayersPerTurn = 2;

// A batch waits for its masks until the device has made its logits, or for this long if that is longer.
constexpr std::chrono::milliseconds kMaskGrace{1};
// With nothing else running, waiting delays only requests that are still to arrive.
constexpr std::chrono::milliseconds kLoneMaskGrace{20};

}  // namespace

Scheduler::Scheduler(Model& model) : model_(model), free_slots_(model.limits().sequences) {
  std::iota(free_slots_.rbegin(), free_slots_.rend(), 0);
}

void Scheduler::add(Sequence sequence) { waiting_.push_back(std::move(sequence)); }

void Scheduler::cancel(RequestId id) {
  for (Running& running : running_) {
    if (running.sequence.id() == id) running.sequence.finish(FinishReason::kCancelled);
  }
  const auto waiting = std::ranges::find(waiting_, id, &Sequence::id);
  if (waiting == waiting_.end()) return;
  waiting->finish(FinishReason::kCancelled);
  waiting_.erase(waiting);
}

void Scheduler::finish_all(FinishReason reason, const std::string& error) {
  for (Running& running : running_) running.sequence.finish(reason, error);
  for (Sequence& sequence : waiting_) sequence.finish(reason, error);
  pass_.clear();
  running_.clear();
  waiting_.clear();
}

EngineStats Scheduler::stats() const {
  return {.running = static_cast<int>(running_.size()),
          .waiting = static_cast<int>(waiting_.size()),
          .cache_usage = 1 - static_cast<double>(model_.cache().free_pages()) / model_.limits().pages,
          .preemptions = counters_.evictions};
}

void Scheduler::take_turn() {
  retire();
  admit();
  if (pass_.empty()) begin_pass();
  const bool has_pass = !pass_.empty();
  if (has_pass) advance_pass();
  if (!step_replies() && !has_pass) await_held_up();
  retire();
}

// A finished sequence keeps its pages for as long as a pass that others need still writes to them.
void Scheduler::retire() {
  const auto finished = [](const Share& share) { return share.owner->sequence.finished(); };
  if (!pass_.empty() && std::ranges::all_of(pass_, finished)) {
    model_.wait();
    for (const Share& share : std::exchange(pass_, {})) share.owner->in_pass = false;
  }
  running_.remove_if([&](const Running& running) {
    if (!running.sequence.finished() || running.in_pass) return false;
    release(running);
    return true;
  });
}

void Scheduler::release(const Running& running) {
  model_.cache().release(running.slot);
  free_slots_.push_back(running.slot);
}

void Scheduler::admit() {
  while (!waiting_.empty() && !free_slots_.empty() &&
         model_.cache().reserve(free_slots_.back(), waiting_.front().size())) {
    running_.push_back({std::move(waiting_.front()), free_slots_.back()});
    running_.back().sequence.start_steering(model_.limits().candidates, mask_threads_);
    waiting_.pop_front();
    free_slots_.pop_back();
  }
}

void Scheduler::begin_pass() {
  std::vector<TokenRun> runs;
  pass_rows_ = 0;
  for (Running& running : running_) {
    const int rows =
        std::min(running.sequence.prompt_size() - running.computed, model_.limits().prompt_rows - pass_rows_);
    if (rows <= 0 || running.sequence.held_up()) continue;
    runs.push_back(running.next_tokens(rows));
    pass_.push_back({&running, rows});
    pass_rows_ += rows;
    running.in_pass = true;
  }
  if (pass_.empty()) return;
  model_.begin_prompt(runs);
  ++counters_.prompt_passes;
  counters_.most_sequences_in_pass = std::max(counters_.most_sequences_in_pass, static_cast<int>(runs.size()));
}

void Scheduler::advance_pass() {
  if (model_.advance_prompt(kFullLayersPerTurn * model_.limits().prompt_rows / pass_rows_)) finish_pass();
}

void Scheduler::finish_pass() {
  std::vector<int32_t> rows;
  std::vector<SampleRequest> requests;
  std::vector<std::pair<Running*, int>> takers;
  std::vector<Sequence*> drawers;
  const auto sample = [&] {
    if (rows.empty()) return;
    const std::span<const SampleResult> results =
        model_.sample_prompt(rows, requests, [&] { return collect_adjustments(drawers); });
    for (size_t i = 0; i < takers.size(); ++i) {
      const auto [owner, position] = takers[i];
      if (!owner->sequence.accept(position, results[i])) owner->computed = position;
    }
    rows.clear();
    requests.clear();
    takers.clear();
    drawers.clear();
  };

  int row = 0;
  for (const Share& share : pass_) {
    Sequence& sequence = share.owner->sequence;
    const int first = std::exchange(share.owner->computed, share.owner->computed + share.rows);
    for (int position = first; position < first + share.rows; ++position, ++row) {
      if (sequence.finished() || !sequence.wants_prompt_row(position)) continue;
      rows.push_back(row);
      requests.push_back(sequence.request_for(position));
      takers.emplace_back(share.owner, position);
      drawers.push_back(sequence.draws_at(position) ? &sequence : nullptr);
      if (static_cast<int>(rows.size()) == model_.limits().reply_rows) sample();
    }
  }
  sample();

  for (const Share& share : std::exchange(pass_, {})) {
    share.owner->in_pass = false;
    if (share.owner->replying()) share.owner->sequence.prompt_done();
  }
}

// Only younger sequences give way, so the oldest always gets to its end.
bool Scheduler::make_room(std::list<Running>::iterator needy) {
  while (!model_.cache().reserve(needy->slot, needy->sequence.size())) {
    Running& youngest = running_.back();
    if (&youngest == &*needy || youngest.in_pass) return false;
    release(youngest);
    if (!youngest.sequence.finished()) {
      waiting_.push_front(std::move(youngest.sequence));
      ++counters_.evictions;
    }
    running_.pop_back();
  }
  return true;
}

bool Scheduler::step_replies() {
  std::vector<Share> shares;
  for (auto running = running_.begin(); running != running_.end(); ++running) {
    if (running->replying() && !running->sequence.held_up() && make_room(running)) shares.push_back({&*running, 1});
  }
  if (shares.empty()) return false;

  // Rows that are left over go to sequences that are catching up. Only a sequence's newest row is drawn from.
  int spare_rows = model_.limits().reply_rows - static_cast<int>(shares.size());
  std::vector<TokenRun> runs;
  std::vector<SampleRequest> requests;
  std::vector<Sequence*> drawers;
  for (auto& [owner, rows] : shares) {
    rows += std::min(owner->sequence.size() - owner->computed - 1, spare_rows);
    spare_rows -= rows - 1;
    runs.push_back(owner->next_tokens(rows));
    requests.resize(requests.size() + rows);
    drawers.resize(requests.size());
    if (owner->sequence.draws_at(owner->computed + rows - 1)) {
      drawers.back() = &owner->sequence;
      requests.back() = owner->sequence.request_for(owner->sequence.size() - 1);
    }
    counters_.replayed_rows += rows - 1;
  }
  const std::span<const SampleResult> results =
      model_.step(runs, requests, [&] { return collect_adjustments(drawers); });
  counters_.steps_inside_passes += pass_.empty() ? 0 : 1;
  counters_.most_sequences_in_step = std::max(counters_.most_sequences_in_step, static_cast<int>(shares.size()));

  size_t end = 0;
  for (const auto& [owner, rows] : shares) {
    end += rows;
    owner->computed += rows;
    if (drawers[end - 1] != nullptr && !owner->sequence.accept(owner->computed - 1, results[end - 1]))
      --owner->computed;
  }
  return true;
}

std::span<const LogitAdjustment> Scheduler::collect_adjustments(std::span<Sequence* const> drawers) {
  const auto is_pending = [](const Sequence* drawer) { return drawer != nullptr && drawer->mask_pending(); };
  const auto all_ready = [&] { return std::ranges::none_of(drawers, is_pending); };
  if (!all_ready() && !mask_threads_.wait(all_ready, running_.size() == 1 ? kLoneMaskGrace : kMaskGrace)) {
    model_.wait();
    counters_.late_masks += std::ranges::count_if(drawers, is_pending);
  }
  adjustments_.clear();
  for (Sequence* drawer : drawers)
    adjustments_.push_back(drawer == nullptr ? LogitAdjustment{} : drawer->take_adjustment());
  return adjustments_;
}

void Scheduler::await_held_up() {
  const auto is_held_up = [](const Running& running) { return running.sequence.held_up(); };
  mask_threads_.wait([&] { return std::ranges::none_of(running_, is_held_up); }, kMaskGrace);
}

}  // namespace sluice
