#pragma once

#include <functional>
#include <vector>

#include "base/progress.h"
#include "checkpoint/checkpoint.h"
#include "device/device.h"
#include "ops/matrix.h"

namespace sluice {

// Moves weights from a checkpoint to their places on a device. Work is listed first, and then done by many threads, in
// pieces small enough to be read, checked and packed within a core's cache. There is never a second copy of the model.
class Loader {
 public:
  explicit Loader(Device& device) : device_(device) {}

  // `source` becomes the matrix's rows from `first_row` on, padded with zeros to a multiple of kWidthMultiple.
  void add_linear(const StoredLinear& source, const MatrixShape& shape, std::byte* matrix, int first_row);
  void add_gated(const StoredMlp& source, const MatrixShape& shape, std::byte* matrix);
  // As the bf16 terms of ops/route.h.
  void add_router(const Tensor& source, const MatrixShape& shape, std::byte* matrix);
  void add_floats(const Tensor& source, std::byte* place);
  void add_bytes(const Tensor& source, std::byte* place);

  void run(int threads, const Progress& progress);

 private:
  class Workspace;
  struct Piece {
    uint64_t bytes;
    std::function<void(Workspace&)> load;
  };

  // `pack` writes the rows from `first` on as a whole matrix of shape `part`.
  using PackRows = std::function<void(Workspace&, int first, const MatrixShape& part, std::byte* out)>;
  void add_rows(const MatrixShape& shape, std::byte* matrix, int first_row, int rows, const PackRows& pack);

  Device& device_;
  std::vector<Piece> pieces_;
};

}  // namespace sluice
