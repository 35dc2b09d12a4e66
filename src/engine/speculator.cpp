#include "engine/speculator.h"

#include <algorithm>
#include <utility>

namespace sluice {

Speculator::Speculator(Model& model, PrefixCache& cache, Clock clock)
    : model_(model), drafter_(model.drafter()), cache_(cache), clock_(std::move(clock)) {}

int Speculator::block_end(const Task& task) const {
  return task.sequence.size() - 1 + std::max(drafter_->config().block_rows, drafter_->config().drafts() + 1);
}

// Drafts never take a page that the request could not have come to need, nor pause another request for one.
bool Speculator::can_draft(const Task& task) const {
  const Sequence& sequence = task.sequence;
  return sequence.draws_at(task.computed) && sequence.most_drafts() > 0 &&
         block_end(task) <= round_up(sequence.greatest_size(), kBlockTokens);
}

bool Speculator::make_room(Task& task) {
  if (block_end(task) <= task.chain.size() * kBlockTokens) return true;
  if (!cache_.has_room()) return false;
  cache_.grow(task.chain);
  return task.chain.placed();
}

bool Speculator::draft(std::span<Task* const> tasks) {
  rounds_.clear();
  if (drafter_ == nullptr) return false;
  std::vector<const DraftHistory*> histories;
  for (const Task* task : tasks) {
    if (!can_draft(*task) || task->sequence.draft_depth()) continue;
    histories.push_back(task->draft_history.empty() ? &everyones_history_ : &task->draft_history);
  }
  // More streams than fit in one pass fill a step well enough by themselves.
  const bool asks = !histories.empty() && std::ssize(histories) <= drafter_->most_sequences();
  decision_ = asks ? policy_.decide(static_cast<int>(tasks.size()), histories) : DepthPolicy::Decision{};

  std::vector<DraftRequest> requests;
  for (Task* task : tasks) {
    const Sequence& sequence = task->sequence;
    if (!can_draft(*task) || !(decision_.draft || sequence.draft_depth())) continue;
    if (std::ssize(requests) == drafter_->most_sequences() || !make_room(*task)) continue;
    requests.push_back({task->slot, sequence.tokens().back(), sequence.request_for(task->computed)});
    rounds_.push_back({task});
  }
  if (requests.empty()) return false;

  const Pacer::Duration start = clock_();
  const std::span<const Draft> drafts = drafter_->draft(requests);
  const double seconds = seconds_since(start);
  for (size_t index = 0; index < drafts.size(); ++index) rounds_[index].draft = drafts[index];
  policy_.note_pass(static_cast<int>(drafts.size()), seconds);
  ++counters_.passes;
  counters_.pass_seconds += seconds;
  return true;
}

// Greedy and sampled drafts are accepted at different rates, and a drafter knows nothing of a request's steering.
Calibration& Speculator::calibration_for(const Sequence& sequence) {
  return calibrations_[(sequence.is_greedy() ? 1 : 0) + (sequence.is_steered() ? 2 : 0)];
}

void Speculator::propose(int spare_rows) {
  for (auto& [task, draft, depth] : rounds_) {
    Sequence& sequence = task->sequence;
    if (const SimulatedAcceptance* simulation = sequence.simulation()) draft.confidence = simulation->chances;
    const std::span<const TokenId> tokens = std::span(draft.tokens).first(drafter_->config().drafts());
    const int usable = sequence.usable_drafts(tokens);
    Survivals survivals{};
    double survival = 1;
    for (int place = 0; place < usable; ++place) {
      survivals[place] = survival *= calibration_for(sequence).chance(draft.confidence[place]);
    }
    task->draft_history.add(survivals, sequence.size() - std::exchange(task->drafted_at, sequence.size()));
    everyones_history_.add(survivals, 1);

    depth = std::min({sequence.draft_depth().value_or(decision_.depth(survivals)), usable, spare_rows});
    spare_rows -= depth;
    sequence.set_drafts(tokens.first(depth));
  }
}

void Speculator::begin_step() {
  if (drafter_ == nullptr) return;
  experts_before_ = model_.expert_counters();
  step_start_ = clock_();
}

void Speculator::end_step(int streams, int rows) {
  if (drafter_ == nullptr) return;
  const double seconds = seconds_since(step_start_);
  int drafts = 0;
  for (const Round& round : rounds_) drafts += round.depth;
  if (streams + drafts < rows) return;  // a sequence was catching up
  const ExpertCounters experts = model_.expert_counters() - experts_before_;
  policy_.note_step({streams, drafts, seconds, experts.miss_seconds, experts.misses});
}

void Speculator::note_outcome(const Task& task, int first_row, int first, int end, int accepted) {
  if (drafter_ == nullptr) return;
  const Sequence& sequence = task.sequence;
  const auto round = std::ranges::find(rounds_, &task, &Round::task);
  for (int place = 0; round != rounds_.end() && place < round->depth; ++place) {
    ++counters_.verified[place];
    counters_.accepted[place] += place < accepted ? 1 : 0;
    if (place <= accepted) calibration_for(sequence).note(round->draft.confidence[place], place < accepted);
  }
  if (sequence.finished() || sequence.draft_depth() == 0) return;
  for (int position = first; position < end; ++position) {
    drafter_->context().keep(first_row + position - first, task.slot, position);
  }
}

void Speculator::release(const Task& task) {
  if (drafter_ == nullptr) return;
  if (task.sequence.finished()) return drafter_->context().forget(task.slot);
  drafter_->context().absorb();
  model_.wait();
}

double Speculator::seconds_since(Pacer::Duration start) const {
  return std::chrono::duration<double>(clock_() - start).count();
}

}  // namespace sluice
