// The linear operation's two kernels. The streaming one reads the weights once from front to back and decodes them in
// registers. The blocked one decodes a panel into the first-level cache and runs many rows past it.

HWY_INLINE void add_row_products(const DecodedRow& weights, const InputTile& input, float* lanes) {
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
HWY_NOINLINE void write_folded(const Product& product, int strip, int row, const StripLanes& lanes) {
  alignas(64) StripLanes by_lane;
  transpose(lanes.data(), kStripRows, kLanes, by_lane.data());
  for (int first = 0; first < kStripRows; first += kWidth) {
    Floats sum = hn::Load(kF32, &by_lane[first]);
    for (int lane = 1; lane < kLanes; ++lane) sum += hn::Load(kF32, &by_lane[lane * kStripRows + first]);
    hn::Store(sum, kF32, &by_lane[first]);
  }
  write_strip(product, strip, row, by_lane.data());
}

// With one row, the loop over rows folds away and the input stays in registers.
template <WeightFormat kFormat, bool kOneRow>
HWY_NOINLINE void stream_strip(const std::byte* tiles, int tile_count, int bits, const InputTile* HWY_RESTRICT inputs,
                               int tile_stride, int rows, StripLanes* HWY_RESTRICT lanes) {
  constexpr int kBytesPerPair = tile_bytes(kFormat) / kHalfStripRows;
  for (; tile_count > 0; --tile_count, tiles += tile_bytes(kFormat, bits), inputs += tile_stride) {
    const Tile<kFormat> tile(tiles, bits);
    HWY_UNROLL(1)
    for (int g = 0; g < kHalfStripRows; ++g) {
      prefetch<kBytesPerPair>(tiles + kPrefetchBytes + g * kBytesPerPair);
      for (int term = 0; term < kTerms<kFormat>; ++term) {
        const DecodedRow first = tile.row(g, 0, term);
        const DecodedRow second = tile.row(g, 1, term);
        for (int row = 0; row < (kOneRow ? 1 : rows); ++row) {
          add_row_products(first, inputs[row], &lanes[row][g * kLanes]);
          add_row_products(second, inputs[row], &lanes[row][(kHalfStripRows + g) * kLanes]);
        }
      }
    }
  }
}

void stream_product(const Product& product, const InputTile* inputs, int tile_stride) {
  const MatrixShape& shape = product.weights.shape;
  const auto stream = with_format(shape.format, [&](auto format) {
    return product.rows == 1 ? stream_strip<format(), true> : stream_strip<format(), false>;
  });
  alignas(64) std::array<StripLanes, kStreamRows> lanes;
  for (int strip = 0; strip < product.strips; ++strip) {
    std::fill_n(lanes.begin(), product.rows, StripLanes{});
    stream(strip_start(product, strip), shape.tiles_per_strip(), shape.trellis_bits(), inputs, tile_stride,
           product.rows, lanes.data());
    for (int row = 0; row < product.rows; ++row) write_folded(product, strip, row, lanes[row]);
  }
}

// A panel is [kGemmDepth][kPanelColumns], and each of its columns is one row of the weights.
constexpr int kPanelStrips = kWidth == 16 ? 2 : 1;
constexpr int kPanelColumns = kPanelStrips * kStripRows;

template <WeightFormat kFormat>
HWY_NOINLINE void decode_into_panel(const std::byte* tile_start, int bits, int term, float* panel) {
  static constexpr auto kColumns = decoded_columns(kFormat);
  prefetch<tile_bytes(kFormat)>(tile_start + kGemmDepth / kTileColumns * tile_bytes(kFormat, bits));
  const Tile<kFormat> tile(tile_start, bits);
  alignas(64) std::array<float, kStripRows * kTileColumns> rows;
  HWY_UNROLL(1)
  for (int g = 0; g < kHalfStripRows; ++g) {
    for (int half = 0; half < 2; ++half) {
      const DecodedRow row = tile.row(g, half, term);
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

void decode_panel(const Product& product, int first_strip, int first_column, int term, float* panel) {
  const WeightFormat format = product.weights.shape.format;
  const int bits = product.weights.shape.trellis_bits();
  const auto decode = with_format(format, [](auto known) { return decode_into_panel<known()>; });
  for (int strip = 0; strip < kPanelStrips; ++strip) {
    for (int column = 0; column < kGemmDepth; column += kTileColumns) {
      const int tile = (first_column + column) / kTileColumns;
      decode(strip_start(product, first_strip + strip) + tile * tile_bytes(format, bits), bits, term,
             panel + column * kPanelColumns + strip * kStripRows);
    }
  }
}

void blocked_product(const Product& product, const Bf16* const* inputs, GemmScratch& scratch) {
  const int rows = product.rows;
  const WeightFormat format = product.weights.shape.format;
  const int terms = with_format(format, [](auto known) { return kTerms<known()>; });
  float* sums = scratch.sums.data();  // [panel][rows][kPanelColumns]
  std::fill_n(sums, rows * kGemmStrips * kStripRows, 0.0F);
  alignas(64) std::array<float, kGemmDepth * kPanelColumns> panel;
  for (int column = 0; column < product.weights.shape.columns; column += kGemmDepth) {
    for (int row = 0; row < rows; ++row) {
      float* widened = &scratch.inputs[row * kGemmDepth];
      format == WeightFormat::kTrellis ? widen_halves(inputs[row] + column, kGemmDepth, widened)
                                       : widen(inputs[row] + column, kGemmDepth, widened);
      prefetch<kGemmDepth * sizeof(Bf16)>(inputs[row] + column + kGemmDepth);
    }
    for (int strip = 0; strip < kGemmStrips; strip += kPanelStrips) {
      for (int term = 0; term < terms; ++term) {
        decode_panel(product, strip, column, term, panel.data());
        add_outer_products<kPanelColumns, kGemmDepth, 1>(scratch.inputs.data(), rows, panel.data(), kGemmDepth,
                                                         sums + strip * kStripRows * rows);
      }
    }
  }
  for (int row = 0; row < rows; ++row) {
    for (int strip = 0; strip < kGemmStrips; ++strip) {
      const float* panel_row = sums + (strip / kPanelStrips * rows + row) * kPanelColumns;
      write_strip(product, strip, row, panel_row + strip % kPanelStrips * kStripRows);
    }
  }
}
