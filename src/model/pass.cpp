#include "model/pass.h"

#include <algorithm>
#include <numeric>

#include "base/fail.h"

namespace sluice {

void Pass::assign(std::span<const TokenRun> runs) {
  count_ = 0;
  for (const TokenRun& run : runs) count_ += static_cast<int>(run.tokens.size());
  if (count_ < 1 || count_ > capacity_) fail("a batch of {} rows, where 1 to {} fit", count_, capacity_);

  runs_.clear();
  int row = 0;
  for (const TokenRun& run : runs) {
    const int rows = static_cast<int>(run.tokens.size());
    int32_t* tokens = inputs_.host() + row;
    int32_t* positions = tokens + count_;
    std::copy(run.tokens.begin(), run.tokens.end(), tokens);
    std::iota(positions, positions + rows, run.first_position);
    std::fill_n(positions + count_, rows, run.sequence);
    if (kind_ == RowKind::kPrompt) runs_.push_back({row, rows, run.first_position, run.sequence});
    row += rows;
  }
}

}  // namespace sluice
