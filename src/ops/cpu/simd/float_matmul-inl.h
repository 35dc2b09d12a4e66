// The GEMV for decode, which reads the weights once and dequantizes them in registers, and the GEMM for prefill, which
// dequantizes a panel into the first-level cache and runs many rows past it.

HWY_INLINE void add_row_products(const WeightRow& weights, const InputTile& input, float* lanes) {
  for (int part = 0; part < kParts; ++part) {
    Floats sum = hn::Load(kF32, lanes + part * kWidth);
    for (int v = part; v < kRowVectors; v += kParts) {
      sum = add_product(weights[v], hn::Load(kF32, &input.values[v * kWidth]), sum);
    }
    hn::Store(sum, kF32, lanes + part * kWidth);
  }
}

using StripLanes = std::array<float, kStripRows * kLanes>;

// Adds each weight row's lanes in ascending order.
HWY_NOINLINE void write_folded(const Matmul& matmul, int strip, int row, const StripLanes& lanes) {
  alignas(64) StripLanes by_lane;
  transpose(lanes.data(), kStripRows, kLanes, by_lane.data());
  for (int first = 0; first < kStripRows; first += kWidth) {
    Floats sum = hn::Load(kF32, &by_lane[first]);
    for (int lane = 1; lane < kLanes; ++lane) sum += hn::Load(kF32, &by_lane[lane * kStripRows + first]);
    hn::Store(sum, kF32, &by_lane[first]);
  }
  write_strip(matmul, strip, row, by_lane.data());
}

// With one row, the loop over rows folds away and the input stays in registers.
template <WeightFormat kFormat, bool kOneRow>
HWY_NOINLINE void gemv_strip(const std::byte* strip, int tile_count, int bits, const InputTile* HWY_RESTRICT inputs,
                             int tile_stride, int rows, StripLanes* HWY_RESTRICT lanes) {
  constexpr int kBytesPerPair = streamed_tile_bytes(kFormat) / kHalfStripRows;
  const std::byte* tiles = strip;
  for (int index = 0; index < tile_count; ++index, tiles += streamed_tile_bytes(kFormat, bits), inputs += tile_stride) {
    const Tile<kFormat> tile = [&]() HWY_ATTR -> Tile<kFormat> {
      if constexpr (kFormat == WeightFormat::kSplitBf16) {
        return {tiles, strip + split::upper_bits_offset(tile_count, index)};
      } else {
        return {tiles, bits};
      }
    }();
    HWY_UNROLL(1)
    for (int g = 0; g < kHalfStripRows; ++g) {
      prefetch<kBytesPerPair>(tiles + kPrefetchBytes + g * kBytesPerPair);
      for (int term = 0; term < Tile<kFormat>::kTerms; ++term) {
        const WeightRow first = tile.row(g, 0, term);
        const WeightRow second = tile.row(g, 1, term);
        for (int row = 0; row < (kOneRow ? 1 : rows); ++row) {
          add_row_products(first, inputs[row], &lanes[row][g * kLanes]);
          add_row_products(second, inputs[row], &lanes[row][(kHalfStripRows + g) * kLanes]);
        }
      }
    }
  }
}

void gemv(const Matmul& matmul, const InputTile* inputs, int tile_stride) {
  const MatrixShape& shape = matmul.weights.shape;
  const auto stream = with_gemv_format(shape.format, [&](auto format) {
    return matmul.rows == 1 ? gemv_strip<format(), true> : gemv_strip<format(), false>;
  });
  alignas(64) std::array<StripLanes, kGemvRows> lanes;
  for (int strip = 0; strip < matmul.strips; ++strip) {
    std::fill_n(lanes.begin(), matmul.rows, StripLanes{});
    stream(strip_start(matmul, strip), shape.tiles_per_strip(), shape.trellis_bits(), inputs, tile_stride, matmul.rows,
           lanes.data());
    for (int row = 0; row < matmul.rows; ++row) write_folded(matmul, strip, row, lanes[row]);
  }
}

// A panel is [kGemmDepth][kPanelColumns], and each of its columns is one row of the weights.
constexpr int kPanelStrips = kWidth == 16 ? 2 : 1;
constexpr int kPanelColumns = kPanelStrips * kStripRows;

template <WeightFormat kFormat>
HWY_NOINLINE void dequantize_into_panel(const std::byte* tile_start, int bits, int term, float* panel) {
  constexpr const ColumnOrder& kColumns = kColumnOrder<kFormat>;
  prefetch<tile_bytes(kFormat)>(tile_start + kGemmDepth / kTileColumns * tile_bytes(kFormat, bits));
  const Tile<kFormat> tile(tile_start, bits);
  alignas(64) std::array<float, kStripRows * kTileColumns> rows;
  HWY_UNROLL(1)
  for (int g = 0; g < kHalfStripRows; ++g) {
    for (int half = 0; half < 2; ++half) {
      const WeightRow row = tile.row(g, half, term);
      float* out = &rows[(half * kHalfStripRows + g) * kTileColumns];
      for (int v = 0; v < kRowVectors; ++v) hn::Store(row[v], kF32, out + v * kWidth);
    }
  }
  HWY_UNROLL(1)
  for (int place = 0; place < kTileColumns; place += kWidth) {
    for (int row = 0; row < kStripRows; row += kWidth) {
      const Square square = load_transposed(&rows[row * kTileColumns + place], kTileColumns * sizeof(float));
      for (int i = 0; i < kWidth; ++i) hn::Store(square[i], kF32, panel + kColumns[place + i] * kPanelColumns + row);
    }
  }
}

void dequantize_panel(const Matmul& matmul, int first_strip, int first_column, int term, float* panel) {
  const WeightFormat format = matmul.weights.shape.format;
  const int bits = matmul.weights.shape.trellis_bits();
  const auto dequantize =
      is_ggml(format) ? nullptr : with_format(format, [](auto known) { return dequantize_into_panel<known()>; });
  for (int strip = 0; strip < kPanelStrips; ++strip) {
    for (int column = 0; column < kGemmDepth; column += kTileColumns) {
      const int tile = (first_column + column) / kTileColumns;
      float* out = panel + column * kPanelColumns + strip * kStripRows;
      if (is_ggml(format)) {
        dequantize_ggml_tile(matmul.weights, matmul.first_strip + first_strip + strip, tile, term, out, kPanelColumns);
      } else {
        dequantize(strip_start(matmul, first_strip + strip) + tile * tile_bytes(format, bits), bits, term, out);
      }
    }
  }
}

void gemm(const Matmul& matmul, const Bf16* const* inputs, GemmScratch& scratch) {
  const int rows = matmul.rows;
  const WeightFormat format = matmul.weights.shape.format;
  const int terms =
      is_ggml(format) ? kGgmlTerms : with_format(format, [](auto known) { return Tile<known()>::kTerms; });
  float* sums = scratch.sums.data();  // [panel][rows][kPanelColumns]
  std::fill_n(sums, rows * kGemmStrips * kStripRows, 0.0F);
  alignas(64) std::array<float, kGemmDepth * kPanelColumns> panel;
  for (int column = 0; column < matmul.weights.shape.columns; column += kGemmDepth) {
    for (int row = 0; row < rows; ++row) {
      float* floats = &scratch.inputs[row * kGemmDepth];
      is_rotated(format) ? f16_to_floats(inputs[row] + column, kGemmDepth, floats)
                         : bf16_to_floats(inputs[row] + column, kGemmDepth, floats);
      prefetch<kGemmDepth * sizeof(Bf16)>(inputs[row] + column + kGemmDepth);
    }
    for (int strip = 0; strip < kGemmStrips; strip += kPanelStrips) {
      for (int term = 0; term < terms; ++term) {
        dequantize_panel(matmul, strip, column, term, panel.data());
        add_outer_products<kPanelColumns, kGemmDepth, 1>(scratch.inputs.data(), rows, panel.data(), kGemmDepth,
                                                         sums + strip * kStripRows * rows);
      }
    }
  }
  for (int row = 0; row < rows; ++row) {
    for (int strip = 0; strip < kGemmStrips; ++strip) {
      const float* panel_row = sums + (strip / kPanelStrips * rows + row) * kPanelColumns;
      write_strip(matmul, strip, row, panel_row + strip % kPanelStrips * kStripRows);
    }
  }
}
