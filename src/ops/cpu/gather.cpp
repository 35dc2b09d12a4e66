#include <algorithm>

#include "ops/cpu/operations.h"

namespace sluice::cpu {

void gather(const Workspace& work, const GatherArgs& args) {
  work.for_each(args.rows, [&](int64_t row, int /*thread*/) {
    std::copy_n(row_of(args.table, args.indices[row], args.width), args.width, row_of(args.out, row, args.width));
  });
}

}  // namespace sluice::cpu
