#include "model/loader.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>
#include <utility>

#include "base/fail.h"
#include "base/units.h"
#include "ops/pack.h"
#include "ops/route.h"

namespace sluice {
namespace {

constexpr uint64_t kPieceBytes = kMiB;
// Each has a few pieces' worth of buffers, which must fit in the headroom of the memory plan.
constexpr int kMaxThreads = 64;
// An SSD needs several reads in flight, however few the cores.
constexpr int kFewestThreads = 8;

// A buffer for some rows of one module.
class RowReader {
 public:
  // Rows past the module's last are zeros.
  StoredRows read(const StoredLinear& source, int first, int rows) {
    const int real = std::clamp(source.rows - first, 0, rows);
    const auto read_part = [&](const Tensor* tensor, size_t row_bytes, std::vector<std::byte>& buffer, auto find_bad) {
      buffer.resize(std::max(buffer.size(), rows * row_bytes));
      std::fill_n(buffer.data() + real * row_bytes, (rows - real) * row_bytes, std::byte{0});
      const std::span stored(buffer.data(), real * row_bytes);
      if (stored.empty()) return;
      tensor->read(first * row_bytes, stored);
      if (const auto fault = find_bad(source.format, stored)) {
        fail("{} holds {}, in rows {} to {}", tensor->label(), *fault, first, first + real - 1);
      }
    };
    read_part(source.codes, stored_code_bytes(source.format, source.columns), codes_, find_bad_code);
    read_part(source.scales, stored_scale_bytes(source.format, source.columns), scales_, find_bad_scale);
    return {codes_.data(), scales_.data(), read_output_scale(source)};
  }

 private:
  std::vector<std::byte> codes_;
  std::vector<std::byte> scales_;
};

std::vector<Bf16> split_into_terms(const std::vector<float>& weights, const MatrixShape& shape) {
  const size_t columns = shape.columns;
  std::vector<Bf16> terms(shape.rows * columns);
  for (size_t index = 0; index < weights.size(); ++index) {
    float rest = weights[index];
    for (size_t term = 0; term < kRouterTerms; ++term) {
      const Bf16 rounded = to_bf16(rest);
      terms[(index / columns * kRouterTerms + term) * columns + index % columns] = rounded;
      rest -= to_float(rounded);
    }
  }
  return terms;
}

}  // namespace

// One thread's buffers.
class Loader::Workspace {
 public:
  std::array<RowReader, 2> readers;

  std::byte* staging(Device& device, uint64_t bytes) {
    if (bytes > capacity_) {
      capacity_ = std::max(bytes, 2 * kPieceBytes);
      staging_ = device.allocate_staging(capacity_);
    }
    return staging_.get();
  }

 private:
  Buffer staging_ = no_buffer();
  uint64_t capacity_ = 0;
};

Loader::Loader(Device& device, int threads)
    : device_(device), pool_(std::clamp(threads, kFewestThreads, kMaxThreads)), workspaces_(pool_.size()) {}

Loader::~Loader() = default;

void Loader::add_rows(const MatrixShape& shape, std::byte* matrix, int first_row, int rows, bool on_host,
                      const PackRows& pack) {
  const auto put = [this, on_host](std::byte* to, const std::byte* from, size_t bytes) {
    on_host ? static_cast<void>(std::memcpy(to, from, bytes)) : device_.copy_now(to, from, bytes);
  };
  const int step = kStripRows * static_cast<int>(std::max<uint64_t>(kPieceBytes / shape.strip_bytes(), 1));
  for (int first = 0; first < rows; first += step) {
    const MatrixShape part{shape.format, std::min(step, rows - first), shape.columns};
    const size_t strip = (first_row + first) / kStripRows;
    pieces_.push_back({part.bytes(), [=, this](Workspace& workspace) {
                         std::byte* packed = workspace.staging(device_, part.bytes());
                         pack(workspace, first, part, packed);
                         put(matrix + strip * shape.strip_bytes(), packed, part.output_scales_offset());
                         if (!has_output_scales(shape.format)) return;
                         constexpr size_t kStripScaleBytes = 2 * sizeof(float);
                         put(matrix + shape.output_scales_offset() + strip * kStripScaleBytes,
                             packed + part.output_scales_offset(), part.strips() * kStripScaleBytes);
                       }});
  }
}

void Loader::add_linear(const StoredLinear& source, const MatrixShape& shape, std::byte* matrix, int first_row,
                        bool on_host) {
  add_rows(shape, matrix, first_row, round_up(source.rows, kWidthMultiple), on_host,
           [&source](Workspace& workspace, int first, const MatrixShape& part, std::byte* out) {
             pack_matrix(part, workspace.readers[0].read(source, first, part.rows), out);
           });
}

void Loader::add_gated(const StoredMlp& source, const MatrixShape& shape, std::byte* matrix, bool on_host) {
  add_rows(shape, matrix, 0, shape.rows, on_host,
           [&source](Workspace& workspace, int first, const MatrixShape& part, std::byte* out) {
             pack_gated_matrix(part, workspace.readers[0].read(source.gate, first / 2, part.rows / 2),
                               workspace.readers[1].read(source.up, first / 2, part.rows / 2), out);
           });
}

void Loader::add_expert(const StoredMlp& source, const ExpertShape& shape, std::byte* place, bool on_host) {
  add_gated(source, shape.gate_up, place, on_host);
  add_linear(source.down, shape.down, place + shape.down_offset(), 0, on_host);
}

void Loader::add_router(const Tensor& source, const MatrixShape& shape, std::byte* matrix) {
  pieces_.push_back({shape.bytes(), [=, this, &source](Workspace& workspace) {
                       const std::vector<Bf16> terms = split_into_terms(read_floats(source), shape);
                       std::byte* packed = workspace.staging(device_, shape.bytes());
                       pack_matrix(shape, {reinterpret_cast<const std::byte*>(terms.data())}, packed);
                       device_.copy_now(matrix, packed, shape.bytes());
                     }});
}

void Loader::add_floats(const Tensor& source, std::byte* place) {
  pieces_.push_back({source.bytes(), [=, this, &source](Workspace&) {
                       const std::vector<float> values = read_floats(source);
                       device_.copy_now(place, values.data(), values.size() * sizeof(float));
                     }});
}

void Loader::add_bytes(const Tensor& source, std::byte* place) {
  for (uint64_t offset = 0; offset < source.bytes(); offset += kPieceBytes) {
    const uint64_t bytes = std::min(kPieceBytes, source.bytes() - offset);
    pieces_.push_back({bytes, [=, this, &source](Workspace& workspace) {
                         std::byte* staged = workspace.staging(device_, bytes);
                         source.read(offset, {staged, bytes});
                         device_.copy_now(place + offset, staged, bytes);
                       }});
  }
}

void Loader::run(const Progress& progress) {
  const std::vector<Piece> pieces = std::exchange(pieces_, {});
  uint64_t total = 0;
  for (const Piece& piece : pieces) total += piece.bytes;
  uint64_t done = 0;
  std::mutex reporting;
  pool_.for_each(std::ssize(pieces), [&](int64_t index, int thread) {
    pieces[index].load(workspaces_[thread]);
    const std::lock_guard lock(reporting);
    done += pieces[index].bytes;
    if (progress) progress(done, total);
  });
}

}  // namespace sluice
