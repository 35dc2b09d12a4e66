#include <algorithm>

#include "ops/cpu/operations.h"

namespace sluice::cpu {

void gather(const Workspace& work, const GatherArgs& args) {
  work.for_each(args.rows, [&](int64_t row, int /*thread*/) {
    const size_t start = static_cast<size_t>(args.indices[row]) * args.width;
    Bf16* out = row_of(args.out, row, args.width);
    if (args.table != nullptr) {
      std::copy_n(args.table + start, args.width, out);
    } else {
      for (int column = 0; column < args.width; ++column) out[column] = args.affine[start + column];
    }
  });
}

}  // namespace sluice::cpu
