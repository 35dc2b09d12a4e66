#include "engine/pass_planner.h"

#include <limits>
#include <map>
#include <unordered_map>
#include <utility>

namespace sluice {
namespace {

constexpr int kMostTimesPassedOver = 2;

// The rows that blocks will have once the pass has run.
class Promises {
 public:
  int operator()(const Block& block) const {
    const auto found = rows_.find(&block);
    return found == rows_.end() ? block.rows() : std::max(found->second, block.rows());
  }

  void add(const Share& share) {
    const int end = share.first + share.rows;
    for (int index = share.first / kBlockTokens; index * kBlockTokens < end; ++index) {
      int& rows = rows_[&share.task->chain[index]];
      rows = std::max(rows, std::min(end - index * kBlockTokens, kBlockTokens));
    }
  }

 private:
  std::unordered_map<const Block*, int> rows_;
};

struct Missing {
  std::vector<Share> shares;  // more than one where the cache lost a block between two that it kept
  int rows = 0;
  bool is_all = false;
};

// The first rows, up to `most`, that a prompt lacks.
Missing find_missing(Task& task, const Promises& promises, int most) {
  Missing missing;
  const int prompt_size = task.sequence.prompt_size();
  for (int position = task.computed;;) {
    if (position < prompt_size) position = task.next_missing(position, promises);
    missing.is_all = position >= prompt_size;
    if (missing.is_all || missing.rows == most) return missing;
    const int rows = std::min({kBlockTokens - position % kBlockTokens, prompt_size - position, most - missing.rows});
    if (missing.shares.empty() || missing.shares.back().first + missing.shares.back().rows < position) {
      missing.shares.push_back({&task, position, 0});
    }
    missing.shares.back().rows += rows;
    missing.rows += rows;
    position += rows;
  }
}

}  // namespace

std::vector<Share> PassPlanner::plan(const std::vector<Task*>& readers, int room) {
  Promises promises;
  const Task* oldest = readers.front();
  std::multimap<std::pair<int, int>, Task*> order;  // equals stay in order of rank
  for (Task* task : readers) {
    const bool goes_first = task == oldest && passed_over_ == kMostTimesPassedOver;
    const int rows = goes_first ? 0 : find_missing(*task, promises, std::numeric_limits<int>::max()).rows;
    order.insert({{task->sequence.priority(), rows}, task});
  }

  std::vector<Share> shares;
  for (const auto& [place, task] : order) {
    const Missing missing = find_missing(*task, promises, room);
    // Prompts that end in this pass would have to wait for the rows of one that does not.
    if (!missing.is_all && !shares.empty()) break;
    for (const Share& share : missing.shares) promises.add(shares.emplace_back(share));
    room -= missing.rows;
  }
  passed_over_ = std::ranges::count(shares, oldest, &Share::task) > 0 ? 0 : passed_over_ + 1;
  return shares;
}

}  // namespace sluice
