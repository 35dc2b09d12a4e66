// Decodes 128 rows of 512 weights in one of GGUF's types from standard input, for the comparison with the gguf package.
// It packs them and multiplies the identity by them on the CPU, and writes the transposed weights as fp32, first from
// the prefill kernel and then from the decode kernel.
// Usage: ggml_probe TYPE

#include <cstdio>
#include <string_view>
#include <vector>

#include "ops/backend.h"
#include "ops/pack.h"

namespace sluice::ops {
namespace {

constexpr size_t kRows = 128;
constexpr size_t kColumns = 512;

int decode(WeightFormat format) {
  const size_t code_bytes = kRows * stored_code_bytes(format, kColumns);
  std::vector<std::byte> scales(kRows * stored_scale_bytes(format, kColumns, 0));
  std::vector<std::byte> blocks(code_bytes + scales.size());
  if (std::fread(blocks.data(), blocks.size(), 1, stdin) != 1) return 1;
  std::vector<std::byte> codes = blocks;
  if (format == WeightFormat::kNvfp4) separate_gguf_nvfp4(blocks, codes.data(), scales.data());

  const std::unique_ptr<HostBackend> cpu = open_cpu_backend(1);
  OpLimits limits = kLeastOpLimits;
  limits.prefill_rows = limits.decode_rows = limits.hidden_width = limits.widest_input = kColumns;
  cpu->reserve(limits);
  const MatrixShape shape{format, kRows, kColumns};
  const device::Buffer packed = cpu->device().allocate(shape.bytes());
  pack_matrix(shape, {codes.data(), scales.data()}, packed.get());
  std::vector<Bf16> identity(kColumns * kColumns);
  for (size_t row = 0; row < kColumns; ++row) identity[row * kColumns + row] = to_bf16(1);
  for (const RowKind kind : {RowKind::kPrefill, RowKind::kDecode}) {
    std::vector<float> out(kColumns * kRows);
    cpu->linear(dense_linear(kind, kColumns, identity.data(), {shape, packed.get()}, out.data(), LinearOutput::kFloat));
    if (std::fwrite(out.data(), sizeof(float), out.size(), stdout) != out.size()) return 1;
  }
  return 0;
}

}  // namespace
}  // namespace sluice::ops

int main(int argc, char** argv) {
  using sluice::WeightFormat;
  for (int number = 0; argc == 2 && number <= static_cast<int>(WeightFormat::kIq1S); ++number) {
    const auto format = static_cast<WeightFormat>(number);
    if (std::string_view(name_of(format)) == argv[1]) return sluice::ops::decode(format);
  }
  return 2;
}
