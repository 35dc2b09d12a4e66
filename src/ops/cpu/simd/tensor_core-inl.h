// The imitation of a GPU's NVFP4 GEMM that ops/tensor_core.h describes. A lane is one output, in the order [g][half].
// Its functions run with the rounding mode toward zero, which is what truncates a sum to fp32.

using Shorts = hn::Vec<decltype(kI16)>;

constexpr int kNvfp4TileBytes = tile_bytes(WeightFormat::kNvfp4);
constexpr int kPartCodeBytes = tile_code_bytes(WeightFormat::kNvfp4) / kParts;
constexpr int kMostScaleOctaves = 6;  // above a lane's least scale, for its weights to fit 16 bits

struct alignas(64) StripSums {
  std::array<float, kLanes> values;
};

// The words of codes of kWidth outputs, at [t][word]. A word's two halves hold even and odd columns.
HWY_INLINE std::array<Words, 8> load_words_by_output(const std::byte* tile, int part) {
  const hn::Repartition<uint64_t, FloatTag> pairs;
  std::array<Words, 8> words;
  for (int i = 0; i < 4; ++i) {
    const Words lower = load_as(kU32, tile + part * kPartCodeBytes + 2 * i * sizeof(Words));
    const Words upper = load_as(kU32, tile + part * kPartCodeBytes + (2 * i + 1) * sizeof(Words));
    words[i] = hn::ConcatEven(kU32, upper, lower);
    words[4 + i] = hn::ConcatOdd(kU32, upper, lower);
  }
  HWY_UNROLL(2)
  for (int bit_of_t = 0; bit_of_t < 2; ++bit_of_t) {
    const std::array<Words, 8> before = words;
    for (int i = 0; i < 4; ++i) {
      const auto lower = hn::BitCast(pairs, before[2 * i]);
      const auto upper = hn::BitCast(pairs, before[2 * i + 1]);
      words[i] = hn::BitCast(kU32, hn::ConcatEven(pairs, upper, lower));
      words[4 + i] = hn::BitCast(kU32, hn::ConcatOdd(pairs, upper, lower));
    }
  }
  return words;
}

HWY_INLINE Bytes load_scale_bytes(const std::byte* tile, int part) {
  return load_as(kU8, tile + kParts * kPartCodeBytes + part * sizeof(Bytes));
}

// Each output's E4M3 byte for block t.
HWY_INLINE Ints scale_byte(Bytes scales, int t) {
  const Words places = hn::Dup128VecFromValues(kU32, 0x80808000, 0x80808001, 0x80808008, 0x80808009);
  return hn::BitCast(kI32, hn::TableLookupBytesOr0(scales, hn::BitCast(kU8, places + hn::Set(kU32, 2 * t))));
}

// How a strip's weights become integers: each output counts in the last place of its own least scale.
struct alignas(64) StripUnits {
  std::array<int32_t, kLanes> least_exponents;
  std::array<int32_t, kLanes> greatest_bytes;

  // 0 if the scales are too far apart, or one is subnormal.
  int largest_weight() const {
    int octaves = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      octaves = std::max(octaves, least_exponents[lane] > 0 ? greatest_bytes[lane] / 8 - least_exponents[lane] : 15);
    }
    return octaves <= kMostScaleOctaves ? 12 * 15 << octaves : 0;
  }
};

// Columns 2 * pair and 2 * pair + 1 of a word, as integers. `scales` holds 32 times the scale, in both halves.
template <int kPair>
HWY_INLINE Shorts integer_weights(Words word, Shorts scales) {
  // Twice the E2M1 value, times 2^11.
  [[maybe_unused]] const auto upper_bytes =
      hn::Dup128VecFromValues(kI8, 0, 8, 16, 24, 32, 48, 64, 96, 0, -8, -16, -24, -32, -48, -64, -96);
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL
  // A lookup of the upper bytes alone needs no shift of its own.
  if constexpr (kPair >= 2) {
    const Words moved = hn::ShiftRight<4 * (kPair - 2)>(word);
    return hn::MulHigh(Shorts{_mm512_maskz_permutexvar_epi8(0xAAAAAAAAAAAAAAAA, moved.raw, upper_bytes.raw)}, scales);
  }
#endif
#if HWY_MAX_BYTES == 64
  alignas(64) static constexpr std::array<int16_t, 32> kTable = [] {
    std::array<int16_t, 32> table{0, 1, 2, 3, 4, 6, 8, 12};
    for (int code = 31; code >= 0; --code)
      table[code] = static_cast<int16_t>(table[code % 8] * (code & 8 ? -2048 : 2048));
    return table;
  }();
  const Shorts codes{_mm512_permutexvar_epi16(hn::ShiftRight<4 * kPair>(word).raw, hn::Load(kI16, kTable.data()).raw)};
#else
  const Words moved = kPair == 3 ? hn::ShiftRight<4>(word) : hn::ShiftLeft<(8 - 4 * kPair) & 15>(word);
  const Shorts codes =
      hn::BitCast(kI16, hn::TableLookupBytes(upper_bytes, hn::BitCast(kI8, moved & hn::Set(kU32, 0x0F000F00))));
#endif
  return hn::MulHigh(codes, scales);
}

HWY_INLINE Floats greater_magnitude(Floats magnitude, Floats value) {
#if HWY_MAX_BYTES == 64
  return Floats{_mm512_range_ps(magnitude.raw, value.raw, 0b1011)};
#else
  return hn::Max(magnitude, hn::Abs(value));
#endif
}

// An input row's running sums in integers, and their greatest magnitudes so far.
struct alignas(64) IntegerSums {
  std::array<int32_t, kLanes> sums;
  std::array<float, kLanes> peaks;
};

// Counts the sums so far in the smaller units of some outputs. Finding the units first would read the strip twice.
HWY_INLINE void refine_units(int32_t* exponents, int first_lane, Ints lower, std::span<IntegerSums> rows) {
  const Ints before = hn::Load(kI32, exponents);
  const Ints shift = before - hn::Min(before, lower);
  hn::Store(before - shift, kI32, exponents);
  for (IntegerSums& row : rows) {
    hn::Store(hn::Load(kI32, &row.sums[first_lane]) << shift, kI32, &row.sums[first_lane]);
    hn::Store(hn::Load(kF32, &row.peaks[first_lane]) * hn::ConvertTo(kF32, hn::Set(kI32, 1) << shift), kF32,
              &row.peaks[first_lane]);
  }
}

// Right for a row as long as no product and no sum reaches 2^(fraction_bits + 1) of the final units.
template <int kProducts>
HWY_NOINLINE void add_in_integers(const std::byte* tiles, int tile_count, const GridRow* inputs, int rows,
                                  StripUnits& units, IntegerSums* HWY_RESTRICT out) {
  constexpr int kPairs = kProducts / 8;  // of each block, in a step
  for (int k = 0; k < tile_count; ++k, tiles += kNvfp4TileBytes) {
    HWY_UNROLL(1)
    for (int part = 0; part < kParts; ++part) {
      prefetch<kNvfp4TileBytes / kParts>(tiles + kPrefetchBytes + part * (kNvfp4TileBytes / kParts));
      // 1. Keep the range of the scales.
      const Bytes scale_bytes = load_scale_bytes(tiles, part);
      const std::array bytes{scale_byte(scale_bytes, 0), scale_byte(scale_bytes, 1), scale_byte(scale_bytes, 2),
                             scale_byte(scale_bytes, 3)};
      int32_t* least = &units.least_exponents[part * kWidth];
      int32_t* greatest = &units.greatest_bytes[part * kWidth];
      hn::Store(hn::Max(hn::Max(hn::Max(bytes[0], bytes[1]), hn::Max(bytes[2], bytes[3])), hn::Load(kI32, greatest)),
                kI32, greatest);
      const Ints lowest = hn::ShiftRight<3>(hn::Min(hn::Min(bytes[0], bytes[1]), hn::Min(bytes[2], bytes[3])));
      if (HWY_UNLIKELY(!hn::AllFalse(kI32, lowest < hn::Load(kI32, least)))) {
        refine_units(least, part * kWidth, lowest, {out, static_cast<size_t>(rows)});
      }
      // 2. A scale's bits, moved into a float whose exponent is counted from the least.
      const Ints bias = hn::ShiftLeft<23>(hn::Set(kI32, 127 + 8) - hn::Load(kI32, least));
      std::array<Shorts, 4> scales;
      for (int t = 0; t < 4; ++t) {
        scales[t] = hn::DupEven(
            hn::BitCast(kI16, hn::ConvertInRangeTo(kI32, hn::BitCast(kF32, hn::ShiftLeft<20>(bytes[t]) + bias))));
      }
      const std::array<Words, 8> words = load_words_by_output(tiles, part);
      HWY_UNROLL(2)
      for (int word = 0; word < 2; ++word) {
        // 3. Half a tile's weights, which is what the registers hold.
        std::array<std::array<Shorts, 4>, 4> weights;  // [t][pair]
        for (int t = 0; t < 4; ++t) {
          const Words codes = words[2 * t + word];
          weights[t] = {integer_weights<0>(codes, scales[t]), integer_weights<1>(codes, scales[t]),
                        integer_weights<2>(codes, scales[t]), integer_weights<3>(codes, scales[t])};
        }
        // 4. Each row's steps.
        for (int row = 0; row < rows; ++row) {
          const int16_t* columns = inputs[row].integers + k * kTileColumns + 8 * word;
          asm("" : "+r"(columns));  // or GCC keeps each of the 16 offsets from it in a register of its own
          Ints sum = hn::Load(kI32, &out[row].sums[part * kWidth]);
          Floats peak = hn::Load(kF32, &out[row].peaks[part * kWidth]);
          HWY_UNROLL(4)
          for (int first = 0; first < 4; first += kPairs) {
            Ints dot = hn::Zero(kI32);
            Ints spare = hn::Zero(kI32);
            HWY_UNROLL(8)
            for (int i = 0; i < 4 * kPairs; ++i) {
              const int t = i / kPairs;
              const int pair = first + i % kPairs;
              int32_t both = 0;
              std::memcpy(&both, columns + kNvfp4Block * t + 2 * pair, sizeof both);
              dot = hn::ReorderWidenMulAccumulate(kI32, weights[t][pair], hn::BitCast(kI16, hn::Set(kI32, both)), dot,
                                                  spare);
            }
            const Floats truncated = hn::ConvertTo(kF32, sum + hn::RearrangeToOddPlusEven(dot, spare));
            peak = greater_magnitude(peak, truncated);
            sum = hn::ConvertInRangeTo(kI32, truncated);
          }
          hn::Store(sum, kI32, &out[row].sums[part * kWidth]);
          hn::Store(peak, kF32, &out[row].peaks[part * kWidth]);
        }
      }
    }
  }
}

HWY_INLINE Floats power_of_two_below(Floats values) {
  return hn::BitCast(kF32, hn::BitCast(kU32, values) & hn::Set(kU32, 0x7F800000));
}

// One step, for any weights and inputs. `first` is its first column of each block.
HWY_INLINE Floats add_step(Floats sum, const std::array<Floats, kTileColumns>& weights, const float* inputs, int first,
                           const TensorCore& core) {
  const int columns = core.products / 4;
  Floats greatest = hn::Max(power_of_two_below(sum), hn::Set(kF32, 0x1p-40F));
  for (int t = 0; t < 4; ++t) {
    for (int column = kNvfp4Block * t + first; column < kNvfp4Block * t + first + columns; ++column) {
      greatest =
          hn::Max(greatest, power_of_two_below(weights[column]) * power_of_two_below(hn::Set(kF32, inputs[column])));
    }
  }
  const Words bits = hn::BitCast(kU32, greatest);
  const Floats to_units = hn::BitCast(kF32, hn::Set(kU32, (254U + core.fraction_bits) << 23) - bits);
  // The whole could need 33 bits, so it is added in two halves, and those by their upper and lower bits.
  std::array<Ints, 2> halves{hn::ConvertInRangeTo(kI32, sum * to_units), hn::Zero(kI32)};
  for (int t = 0; t < 4; ++t) {
    for (int column = kNvfp4Block * t + first; column < kNvfp4Block * t + first + columns; ++column) {
      halves[t / 2] += hn::ConvertInRangeTo(kI32, weights[column] * hn::Set(kF32, inputs[column]) * to_units);
    }
  }
  const Ints upper = hn::ShiftRight<8>(halves[0]) + hn::ShiftRight<8>(halves[1]);
  const Ints lower = (halves[0] & hn::Set(kI32, 255)) + (halves[1] & hn::Set(kI32, 255));
  return (hn::ConvertTo(kF32, upper) * hn::Set(kF32, 256) + hn::ConvertTo(kF32, lower)) *
         hn::BitCast(kF32, bits - hn::Set(kU32, static_cast<uint32_t>(core.fraction_bits) << 23));
}

// For the rows that add_in_integers() cannot serve. It is about eight times slower.
HWY_NOINLINE void add_in_floats(const std::byte* tiles, int tile_count, const TensorCore& core, const GridRow* inputs,
                                std::span<const int> rows, StripSums* HWY_RESTRICT out) {
  for (const int row : rows) out[row] = {};
  for (int k = 0; k < tile_count; ++k, tiles += kNvfp4TileBytes) {
    for (int part = 0; part < kParts; ++part) {
      const std::array<Words, 8> words = load_words_by_output(tiles, part);
      std::array<Floats, kTileColumns> weights;
      for (int t = 0; t < 4; ++t) {
        const Floats scale = hn::BitCast(kF32, hn::ShiftLeft<20>(scale_byte(load_scale_bytes(tiles, part), t))) *
                             hn::Set(kF32, 0x1p119F);
        for (int nibble = 0; nibble < kNvfp4Block; ++nibble) {
          const Bytes doubled = look_up_e2m1<0>(hn::ShiftRightSame(words[2 * t + nibble / 8], nibble % 8 * 4));
          weights[kNvfp4Block * t + nibble / 8 * 8 + nibble_column(nibble % 8)] =
              hn::ConvertTo(kF32, hn::ShiftRight<24>(hn::ShiftLeft<24>(hn::BitCast(kI32, doubled)))) * scale;
        }
      }
      for (const int row : rows) {
        std::array<float, kTileColumns> values;
        std::copy_n(inputs[row].integers + k * kTileColumns, kTileColumns, values.begin());
        Floats sum = hn::Load(kF32, &out[row].values[part * kWidth]);
        for (int first = 0; first < kNvfp4Block; first += core.products / 4)
          sum = add_step(sum, weights, values.data(), first, core);
        hn::Store(sum, kF32, &out[row].values[part * kWidth]);
      }
    }
  }
}

// The sums of a strip's weights times the inputs' integers.
HWY_NOINLINE void add_as_tensor_core(const std::byte* tiles, int tile_count, const TensorCore& core,
                                     const GridRow* inputs, int rows, StripSums* HWY_RESTRICT out) {
  StripUnits units{};
  units.least_exponents.fill(15);
  std::array<IntegerSums, kTensorCoreRows> integers;
  std::fill_n(integers.begin(), rows, IntegerSums{});
  (core.products == 16 ? add_in_integers<16> : add_in_integers<8>)(tiles, tile_count, inputs, rows, units,
                                                                   integers.data());
  const int largest_weight = units.largest_weight();
  const int32_t bound = 2 << core.fraction_bits;
  std::array<int, kTensorCoreRows> hard_rows;
  size_t hard_count = 0;
  for (int row = 0; row < rows; ++row) {
    Floats peak = hn::Zero(kF32);
    for (int lane = 0; lane < kLanes; lane += kWidth) {
      peak = hn::Max(peak, hn::Load(kF32, &integers[row].peaks[lane]));
      // An E4M3 value's last place is 2^(exponent - 10), and the codes were doubled.
      const Ints unit = hn::ShiftLeft<23>(hn::Load(kI32, &units.least_exponents[lane]) + hn::Set(kI32, 127 - 11));
      hn::Store(hn::ConvertTo(kF32, hn::Load(kI32, &integers[row].sums[lane])) * hn::BitCast(kF32, unit), kF32,
                &out[row].values[lane]);
    }
    if (largest_weight == 0 || largest_weight * inputs[row].largest >= bound ||
        hn::ReduceMax(kF32, peak) >= static_cast<float>(bound)) {
      hard_rows[hard_count++] = row;
    }
  }
  if (hard_count > 0) add_in_floats(tiles, tile_count, core, inputs, {hard_rows.data(), hard_count}, out);
}

void tensor_core_gemm(const Matmul& matmul, const TensorCore& core, const GridRow* inputs) {
  std::array<StripSums, kTensorCoreRows> sums;
  for (int strip = 0; strip < matmul.strips; ++strip) {
    std::fesetround(FE_TOWARDZERO);
    add_as_tensor_core(strip_start(matmul, strip), matmul.weights.shape.tiles_per_strip(), core, inputs, matmul.rows,
                       sums.data());
    std::fesetround(FE_TONEAREST);
    for (int row = 0; row < matmul.rows; ++row) {
      StripSums by_half;
      for (int lane = 0; lane < kLanes; ++lane) {
        by_half.values[lane % 2 * kHalfStripRows + lane / 2] = sums[row].values[lane] * inputs[row].step;
      }
      write_strip(matmul, strip, row, by_half.values.data());
    }
  }
}

GridRow round_to_grid(const Bf16* values, int width, int16_t* integers) {
  uint16_t largest = 0;
  for (int i = 0; i < width; ++i) largest = std::max<uint16_t>(largest, values[i].bits & 0x7FFF);
  InputGrid grid(largest);
  uint64_t squares = 0;
  for (int i = 0; i < width; ++i) squares += static_cast<uint32_t>(grid.integer(values[i]) * grid.integer(values[i]));
  grid.fit(squares, width);
  for (int i = 0; i < width; ++i) integers[i] = static_cast<int16_t>(grid.integer(values[i]));
  return {integers, grid.step(), grid.integer({largest})};
}
