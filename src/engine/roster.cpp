#include "engine/roster.h"

#include <numeric>
#include <utility>

namespace sluice {
namespace {

constexpr size_t kMostPreparations = 32;

void move_by_rank(std::list<Task>& to, std::list<Task>& from, std::list<Task>::iterator task) {
  const auto outranks = [&](const Task& other) { return other.rank() < task->rank(); };
  to.splice(std::find_if(to.rbegin(), to.rend(), outranks).base(), from, task);
}

}  // namespace

Roster::Roster(PrefixCache& cache, int slots, std::function<void()> abandon_pass,
               std::function<void(const Task&)> leaving)
    : cache_(cache), abandon_pass_(std::move(abandon_pass)), leaving_(std::move(leaving)), free_slots_(slots) {
  std::iota(free_slots_.rbegin(), free_slots_.rend(), 0);
}

void Roster::add(Sequence sequence) { enter(std::move(sequence), false); }

void Roster::add_preparation(Sequence sequence) {
  preparations_.push_back(std::move(sequence));
  // One that has yielded may have come back to a full queue.
  while (preparations_.size() > kMostPreparations) preparations_.pop_front();
}

Roster::Position Roster::enter(Sequence sequence, bool is_preparation) {
  Chain chain = cache_.open(sequence.keys(), sequence.size());
  std::list<Task> entering;
  entering.push_back({std::move(sequence), std::move(chain), is_preparation});
  const auto task = entering.begin();
  move_by_rank(waiting_, entering, task);
  changed_ = true;
  return task;
}

void Roster::cancel(RequestId id) {
  const auto has_id = [id](const Task& task) { return task.sequence.id() == id; };
  if (const auto task = std::ranges::find_if(running_, has_id); task != running_.end()) {
    task->sequence.finish(FinishReason::kCancelled);
  } else if (const auto waiting = std::ranges::find_if(waiting_, has_id); waiting != waiting_.end()) {
    waiting->sequence.finish(FinishReason::kCancelled);
    cache_.close(waiting->chain);
    waiting_.erase(waiting);
  }
}

void Roster::finish_all(FinishReason reason, const std::string& error) {
  for (Task& task : running_) task.sequence.finish(reason, error);
  while (!running_.empty()) remove(running_.begin());
  for (Task& task : waiting_) {
    task.sequence.finish(reason, error);
    cache_.close(task.chain);
  }
  waiting_.clear();
  preparations_.clear();
}

void Roster::retire() {
  for (auto next = running_.begin(); next != running_.end();) {
    const auto task = next++;
    if (task->sequence.finished() && !task->in_pass) remove(task);
  }
}

void Roster::remove(Position task) {
  if (!task->is_preparation) leaving_(*task);
  cache_.close(task->chain);
  free_slots_.push_back(task->slot);
  running_.erase(task);
  changed_ = true;
}

void Roster::make_room() {
  for (Task& task : running_) {
    if (!task.needs_block()) continue;
    while (!cache_.has_room() && &task != &running_.back()) pause_last();
    if (cache_.has_room()) cache_.grow(task.chain);
  }
  if (std::exchange(changed_, false)) admit();
  if (running_.empty() && waiting_.empty()) begin_preparation();
}

void Roster::admit() {
  if (!waiting_.empty() && is_preparing()) pause_last();
  for (auto task = waiting_.begin(); task != waiting_.end();) {
    std::vector<const Chain*> below;
    for (const Task& other : running_) {
      if (task->rank() < other.rank()) below.push_back(&other.chain);
    }
    if (below.empty() && free_slots_.empty()) return;
    if (!cache_.fits(task->chain, below)) {
      ++task;
      continue;
    }
    while (free_slots_.empty() || !cache_.fits(task->chain)) pause_last();
    start(task++);
  }
}

void Roster::begin_preparation() {
  while (running_.empty() && !preparations_.empty()) {
    Sequence sequence = std::move(preparations_.front());
    preparations_.pop_front();
    if (!cache_.has(sequence.keys().back())) start(enter(std::move(sequence), true));
  }
}

void Roster::start(Position task) {
  task->slot = free_slots_.back();
  free_slots_.pop_back();
  task->computed = 0;
  cache_.hold(task->chain, task->slot);
  move_by_rank(running_, waiting_, task);
}

void Roster::pause_last() {
  const auto task = std::prev(running_.end());
  if (task->in_pass) abandon_pass_();
  if (task->sequence.finished()) return remove(task);
  if (task->is_preparation) {
    preparations_.push_front(std::move(task->sequence));
    return remove(task);
  }
  leaving_(*task);
  cache_.release(task->chain);
  if (task->needs_block()) cache_.grow(task->chain);
  free_slots_.push_back(task->slot);
  move_by_rank(waiting_, running_, task);
  changed_ = true;
  ++pauses_;
}

}  // namespace sluice
