#include "engine/scheduler/request_queue.h"

#include <numeric>
#include <utility>

namespace sluice::engine {
namespace {

constexpr size_t kMostPreparations = 32;

void move_in_order(std::list<Sequence>& to, std::list<Sequence>& from, std::list<Sequence>::iterator sequence) {
  const auto precedes = [&](const Sequence& other) { return other.queue_order() < sequence->queue_order(); };
  to.splice(std::find_if(to.rbegin(), to.rend(), precedes).base(), from, sequence);
}

// Rows after the prompt's were computed by decode, and are not kept.
void keep_partial_block(memory::PrefixCache& cache, const Sequence& sequence) {
  const int index = sequence.prompt_size() / kBlockTokens;
  if (index == sequence.block_table.size()) return;
  const int rows = std::min(sequence.prompt_size() % kBlockTokens, sequence.block_table[index].rows());
  const std::optional<Digest> key = sequence.key_until(index * kBlockTokens + rows);
  if (rows > 0 && key) cache.keep_partial(sequence.block_table, index, rows, *key);
}

// Takes the longest partial block that the prompt goes beyond. A prompt that is only repeated leaves it for the next
// turn.
void continue_partial_block(memory::PrefixCache& cache, const Sequence& sequence) {
  const int first = sequence.next_missing(0, [](const memory::Block& block) { return block.rows(); });
  for (int end = std::min(round_up(first + 1, kBlockTokens), sequence.prompt_size()) - 1; end > first; --end) {
    const std::optional<Digest> key = sequence.key_until(end);
    if (!key || cache.continue_partial(sequence.block_table, first / kBlockTokens, *key)) return;
  }
}

}  // namespace

RequestQueue::RequestQueue(memory::PrefixCache& cache, int slots, std::function<void()> abandon_prefill,
                           std::function<void(const Sequence&)> leaving)
    : cache_(cache), abandon_prefill_(std::move(abandon_prefill)), leaving_(std::move(leaving)), free_slots_(slots) {
  std::iota(free_slots_.rbegin(), free_slots_.rend(), 0);
}

void RequestQueue::add_preparation(Sequence sequence) {
  preparations_.push_back(std::move(sequence));
  // A preempted preparation may have come back to a full queue.
  while (preparations_.size() > kMostPreparations) preparations_.pop_front();
}

RequestQueue::Position RequestQueue::enter(Sequence sequence, bool is_preparation) {
  sequence.block_table = cache_.open(sequence.keys(), sequence.size());
  sequence.is_preparation = is_preparation;
  std::list<Sequence> entering;
  entering.push_back(std::move(sequence));
  const auto place = entering.begin();
  move_in_order(waiting_, entering, place);
  changed_ = true;
  return place;
}

void RequestQueue::cancel(RequestId id, FinishReason reason) {
  if (const auto sequence = std::ranges::find(running_, id, &Sequence::id); sequence != running_.end()) {
    sequence->finish(reason);
  } else if (const auto waiting = std::ranges::find(waiting_, id, &Sequence::id); waiting != waiting_.end()) {
    waiting->finish(reason);
    cache_.close(waiting->block_table);
    waiting_.erase(waiting);
  }
}

void RequestQueue::drop_preparations() {
  preparations_.clear();
  if (is_preparing()) running_.back().finish(FinishReason::kCancelled);
}

void RequestQueue::finish_all(FinishReason reason, const std::string& error) {
  for (Sequence& sequence : running_) sequence.finish(reason, error);
  while (!running_.empty()) remove(running_.begin());
  for (Sequence& sequence : waiting_) {
    sequence.finish(reason, error);
    cache_.close(sequence.block_table);
  }
  waiting_.clear();
  preparations_.clear();
}

void RequestQueue::retire() {
  for (auto next = running_.begin(); next != running_.end();) {
    const auto sequence = next++;
    if (sequence->finished() && !sequence->in_prefill) remove(sequence);
  }
}

Sequence RequestQueue::remove(Position sequence) {
  if (!sequence->is_preparation) leaving_(*sequence);
  keep_partial_block(cache_, *sequence);
  cache_.close(sequence->block_table);
  std::erase_if(preparations_, [&](const Sequence& past) { return sequence->continues(past, past.prompt_size()); });
  free_slots_.push_back(sequence->slot);
  Sequence removed = std::move(*sequence);
  running_.erase(sequence);
  changed_ = true;
  return removed;
}

void RequestQueue::make_room() {
  for (Sequence& sequence : running_) {
    if (!sequence.needs_block()) continue;
    while (!cache_.has_room() && &sequence != &running_.back()) preempt_last();
    if (cache_.has_room()) cache_.grow(sequence.block_table);
  }
  if (std::exchange(changed_, false)) admit();
  if (running_.empty() && waiting_.empty()) begin_preparation();
}

std::optional<int> RequestQueue::tokens_added_to(const Sequence& preparation, int tokens) const {
  std::optional<int> most;
  for (const Sequence& sequence : waiting_) {
    if (!sequence.continues(preparation, tokens)) return std::nullopt;
    most = std::max(most.value_or(0), sequence.prompt_size() - tokens);
  }
  return most;
}

void RequestQueue::admit() {
  if (!waiting_.empty() && is_preparing()) preempt_last();
  for (auto sequence = waiting_.begin(); sequence != waiting_.end();) {
    std::vector<const memory::BlockTable*> below;
    for (const Sequence& other : running_) {
      if (sequence->queue_order() < other.queue_order()) below.push_back(&other.block_table);
    }
    if (below.empty() && free_slots_.empty()) return;
    if (!cache_.fits(sequence->block_table, below)) {
      ++sequence;
      continue;
    }
    while (free_slots_.empty() || !cache_.fits(sequence->block_table)) preempt_last();
    start(sequence++);
  }
}

void RequestQueue::begin_preparation() {
  while (running_.empty() && !preparations_.empty()) {
    Sequence sequence = std::move(preparations_.front());
    preparations_.pop_front();
    const int end = sequence.prompt_size();
    if (!cache_.has(sequence.key_until(end).value(), (end - 1) % kBlockTokens + 1))
      start(enter(std::move(sequence), true));
  }
}

void RequestQueue::start(Position sequence) {
  sequence->slot = free_slots_.back();
  free_slots_.pop_back();
  sequence->computed = 0;
  cache_.hold(sequence->block_table, sequence->slot);
  continue_partial_block(cache_, *sequence);
  move_in_order(running_, waiting_, sequence);
}

void RequestQueue::preempt_last() {
  const auto sequence = std::prev(running_.end());
  if (sequence->in_prefill) abandon_prefill_();
  if (sequence->finished()) return static_cast<void>(remove(sequence));
  if (sequence->is_preparation) return preparations_.push_front(remove(sequence));
  leaving_(*sequence);
  cache_.release(sequence->block_table);
  if (sequence->needs_block()) cache_.grow(sequence->block_table);
  free_slots_.push_back(sequence->slot);
  move_in_order(waiting_, running_, sequence);
  changed_ = true;
  ++preemptions_;
}

}  // namespace sluice::engine
