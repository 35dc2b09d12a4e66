#include "engine/scheduler.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace sluice {
namespace {

// A turn's prompt work, in layers of a full pass. A shorter pass runs as many more layers.
constexpr int kFullLayersPerTurn = 2;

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
  if (!pass_.empty()) advance_pass();
  step_replies();
  retire();
}

// A finished sequence keeps its pages for as long as a pass that others need still writes to them.
void Scheduler::retire() {
  const auto finished = [](const Share& share) { return share.owner->sequence.finished(); };
  if (!pass_.empty() && std::ranges::all_of(pass_, finished)) {
    model_.abandon_prompt();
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
    if (rows <= 0) continue;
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
  std::vector<std::pair<Sequence*, int>> takers;
  const auto sample = [&] {
    if (rows.empty()) return;
    const std::span<const SampleResult> results = model_.sample_prompt(rows, requests);
    for (size_t i = 0; i < takers.size(); ++i) takers[i].first->accept(takers[i].second, results[i]);
    rows.clear();
    requests.clear();
    takers.clear();
  };

  int row = 0;
  for (const Share& share : pass_) {
    Sequence& sequence = share.owner->sequence;
    for (int position = share.owner->computed; position < share.owner->computed + share.rows; ++position, ++row) {
      if (sequence.finished() || !sequence.wants_prompt_row(position)) continue;
      rows.push_back(row);
      requests.push_back(sequence.request_for(position));
      takers.emplace_back(&sequence, position);
      if (static_cast<int>(rows.size()) == model_.limits().reply_rows) sample();
    }
  }
  sample();

  for (const Share& share : std::exchange(pass_, {})) {
    share.owner->in_pass = false;
    share.owner->computed += share.rows;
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

void Scheduler::step_replies() {
  std::vector<Share> shares;
  for (auto running = running_.begin(); running != running_.end(); ++running) {
    if (running->replying() && make_room(running)) shares.push_back({&*running, 1});
  }
  if (shares.empty()) return;

  // Rows that are left over go to sequences that are catching up. Only a sequence's newest row is drawn from.
  int spare_rows = model_.limits().reply_rows - static_cast<int>(shares.size());
  std::vector<TokenRun> runs;
  std::vector<SampleRequest> requests;
  for (auto& [owner, rows] : shares) {
    rows += std::min(owner->sequence.size() - owner->computed - 1, spare_rows);
    spare_rows -= rows - 1;
    runs.push_back(owner->next_tokens(rows));
    requests.resize(requests.size() + rows);
    if (owner->computed + rows == owner->sequence.size()) {
      requests.back() = owner->sequence.request_for(owner->sequence.size() - 1);
    }
    counters_.replayed_rows += rows - 1;
  }
  const std::span<const SampleResult> results = model_.step(runs, requests);
  counters_.steps_inside_passes += pass_.empty() ? 0 : 1;
  counters_.most_sequences_in_step = std::max(counters_.most_sequences_in_step, static_cast<int>(shares.size()));

  size_t end = 0;
  for (const auto& [owner, rows] : shares) {
    end += rows;
    owner->computed += rows;
    if (owner->computed == owner->sequence.size()) owner->sequence.accept(owner->computed - 1, results[end - 1]);
  }
}

}  // namespace sluice
