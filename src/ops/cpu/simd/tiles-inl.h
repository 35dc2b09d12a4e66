// The weight formats on the CPU: how a tile (ops/matrix.h) is dequantized, exactly, and a strip's outputs are written.

constexpr int kRowVectors = kTileColumns / kWidth;
constexpr int kTileRowBytes = 64;  // every format stores its codes in lines of this length

// Far enough ahead to cover the memory's latency. A prefetch past the end of a matrix is harmless.
constexpr int kPrefetchBytes = 4096;

// A tile's row, exactly, in its format's ColumnOrder.
using WeightRow = std::array<Floats, kRowVectors>;

// Two vectors of E4M3 values times kE4m3ViaF16Factor, from their codes as signed bytes times 128.
HWY_INLINE void dequantize_shifted_e4m3(hn::Vec<decltype(kI16)> shifted, Floats& first, Floats& second) {
  const auto bits = hn::AndNot(hn::Set(kI16, 0x4000), shifted);  // drops the sign's copy
  const hn::Rebind<int16_t, FloatTag> half;
  const hn::Rebind<hwy::float16_t, FloatTag> binary16;
  first = hn::PromoteTo(kF32, hn::BitCast(binary16, hn::LowerHalf(half, bits)));
  second = hn::PromoteTo(kF32, hn::BitCast(binary16, hn::UpperHalf(half, bits)));
}

HWY_INLINE void dequantize_e4m3(const std::byte* codes, Floats& first, Floats& second) {
  const auto extended = hn::PromoteTo(kI16, load_as(hn::Rebind<int8_t, decltype(kI16)>(), codes));
  dequantize_shifted_e4m3(hn::ShiftLeft<7>(extended), first, second);
}

// The even or the odd codes. One multiply picks them, extends their signs and shifts them.
HWY_INLINE void dequantize_e4m3_of_pairs(hn::Vec<decltype(kI8)> codes, int parity, Floats& first, Floats& second) {
  const Bytes picker = hn::BitCast(kU8, hn::Set(kU32, 0x00800080U << (8 * parity)));
  dequantize_shifted_e4m3(hn::SatWidenMulPairwiseAdd(kI16, picker, codes), first, second);
}

// Twice the E2M1 value of each byte's low nibble, plus `kBias`.
template <int kBias>
HWY_INLINE Bytes look_up_e2m1(Words codes) {
  const auto doubled = hn::Dup128VecFromValues(kI8, 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12);
  const Bytes table = hn::BitCast(kU8, doubled + hn::Set(kI8, kBias));
#if HWY_TARGET == HWY_AVX3_DL
  // The table repeats across the register, so this needs no mask.
  return Bytes{_mm512_maskz_permutexvar_epi8(~0ULL, codes.raw, table.raw)};
#else
  return hn::TableLookupBytes(table, hn::BitCast(kU8, codes & hn::Set(kU32, 0x0F0F0F0F)));
#endif
}

// row(g, half, term) gives kTerms terms that add up to the weights, and whose products with an input are exact in fp32.
// Lane 4t + word of the step-th 16 values holds column(step, t, word). `bits` is the width of a trellis's codes.
template <WeightFormat kFormat>
class Tile;

template <int kCodeBits>
struct TileDefaults {
  static constexpr int kTerms = 1;
  static constexpr int column(int step, int t, int word) {
    if (kCodeBits <= 4) return 16 * t + 8 * (word % 2) + nibble_column(2 * step + word / 2);
    return 32 * (step % 2) + 8 * t + 2 * word + step / 2;
  }
};

template <>
class Tile<WeightFormat::kBf16> : public TileDefaults<16> {
 public:
  static constexpr int column(int step, int t, int word) { return 16 * t + 8 * (step / 2) + 2 * word + step % 2; }
  Tile(const std::byte* tile, int /*bits*/) : codes_(tile) {}

  HWY_INLINE WeightRow row(int g, int half, int /*term*/) const {
    WeightRow out;
    for (int i = 0; i < 2; ++i) {
      const std::byte* line = codes_ + ((half * 2 + i) * kHalfStripRows + g) * kTileRowBytes;
      for (int part = 0; part < kParts; ++part) {
        const Words pairs = load_as(kU32, line + part * sizeof(Words));
        out[2 * i * kParts + part] = first_of_pairs(pairs);
        out[(2 * i + 1) * kParts + part] = second_of_pairs(pairs);
      }
    }
    return out;
  }

 private:
  const std::byte* codes_;
};

// A row of a tile of bytes. dequantize(codes, parity, first, second) gives the even or the odd codes' values.
template <typename Dequantize>
HWY_INLINE WeightRow byte_row(const std::byte* tile, int g, int half, Dequantize dequantize) {
  const std::byte* line = tile + (half * kHalfStripRows + g) * kTileRowBytes;
  WeightRow out;
  for (int part = 0; part < kParts; ++part) {
    const auto codes = load_as(kI8, line + part * sizeof(Bytes));
    for (int parity = 0; parity < 2; ++parity) {
      const int v = 2 * (parity * kParts + part);
      dequantize(codes, parity, out[v], out[v + 1]);
    }
  }
  return out;
}

// 2^(byte - 127) / kE4m3ViaF16Factor, which is never subnormal.
HWY_INLINE Floats dequantize_e8m0(const void* bytes) {
  const Words exponents = hn::PromoteTo(kU32, load_as(hn::Rebind<uint8_t, FloatTag>(), bytes));
  return hn::BitCast(kF32, hn::ShiftLeft<23>(exponents + hn::Set(kU32, 8)));
}

// MXFP8, and per-channel FP8, which has no block scales.
template <WeightFormat kFormat>
  requires(traits_of(kFormat).codes == CodeType::kE4m3)
class Tile<kFormat> : public TileDefaults<8> {
 public:
  Tile(const std::byte* tile, int /*bits*/) : codes_(tile) {
    const std::byte* scales = tile + tile_code_bytes(kFormat);
    for (int i = 0; i < kScales; i += kWidth) hn::Store(dequantize_e8m0(scales + i), kF32, &scales_[i]);
  }

  HWY_INLINE WeightRow row(int g, int half, int /*term*/) const {
    WeightRow out = byte_row(codes_, g, half, [](auto codes, int parity, Floats& first, Floats& second) HWY_ATTR {
      dequantize_e4m3_of_pairs(codes, parity, first, second);
    });
    for (int v = 0; v < kRowVectors; ++v) {
      out[v] *= hn::Set(kF32, kScales > 0 ? scales_[(g * 2 + v / kParts % 2) * 2 + half] : 1 / kE4m3ViaF16Factor);
    }
    return out;
  }

 private:
  static constexpr int kScales = tile_scale_bytes(kFormat);
  static_assert(kScales == 0 || traits_of(kFormat).scales == ScaleType::kE8m0, "other scales need their own tile");

  alignas(64) std::array<float, kScales> scales_;
  const std::byte* codes_;
};

// One part of a row of a tile of nibbles, with a code in the low nibble of each byte. Byte `step` of its words is for
// vector step * kParts + part of a WeightRow.
HWY_INLINE Words nibbles_of_row(const void* tile, int g, int half, int part) {
  const hn::Repartition<uint64_t, FloatTag> blocks;
  const Words codes = load_as(kU32, static_cast<const std::byte*>(tile) + g * kTileRowBytes + part * sizeof(Words));
  const auto low = hn::BitCast(blocks, codes);
  const auto high = hn::BitCast(blocks, hn::ShiftRight<4>(codes));
  return hn::BitCast(kU32, half == 0 ? hn::InterleaveLower(blocks, low, high) : hn::InterleaveUpper(blocks, low, high));
}

template <>
class Tile<WeightFormat::kSplitBf16> : public TileDefaults<16> {
 public:
  static constexpr auto column = Tile<WeightFormat::kBf16>::column;
  Tile(const std::byte* tile, const std::byte* upper_bits) : tile_(tile), upper_bits_(upper_bits) {}

  HWY_INLINE WeightRow row(int g, int half, int /*term*/) const {
    const auto each_byte = [](uint32_t byte) HWY_ATTR { return hn::Set(kU32, byte * 0x01010101); };
    const auto base = static_cast<uint32_t>(tile_[split::kBasesOffset + g * 2 + half]);
    WeightRow out;
    for (int part = 0; part < kParts; ++part) {
      const Words nibbles = nibbles_of_row(tile_ + split::kNibblesOffset, g, half, part);
      Words exponents = (nibbles & each_byte(7)) + each_byte(base & ~split::kHasUpperBits);
      if (HWY_UNLIKELY(base >= split::kHasUpperBits)) {
        exponents += hn::ShiftLeft<3>(nibbles_of_row(upper_bits_, g, half, part) & each_byte(15));
      }
      const Bytes high = hn::BitCast(kU8, hn::BitwiseIfThenElse(each_byte(0x80), hn::ShiftLeft<4>(nibbles), exponents));
      const Bytes low = load_as(kU8, tile_ + (half * kHalfStripRows + g) * kTileRowBytes + part * sizeof(Bytes));
      for (int i = 0; i < 2; ++i) {
        const Words pairs =
            hn::BitCast(kU32, i == 0 ? hn::InterleaveLower(kU8, low, high) : hn::InterleaveUpper(kU8, low, high));
        out[2 * i * kParts + part] = first_of_pairs(pairs);
        out[(2 * i + 1) * kParts + part] = second_of_pairs(pairs);
      }
    }
    return out;
  }

 private:
  const std::byte* tile_;
  const std::byte* upper_bits_;
};

class E2m1Tile : public TileDefaults<4> {
 public:
  HWY_INLINE WeightRow row(int g, int half, int /*term*/) const {
    const hn::Half<FloatTag> narrow;
    const Words scale_places = hn::ShiftLeft<1>(hn::ShiftRight<2>(hn::Iota(kU32, 0))) + hn::Set(kU32, half);
    WeightRow out;
    for (int part = 0; part < kParts; ++part) {
      const Ints values = hn::BitCast(kI32, look_up_e2m1<0>(nibbles_of_row(codes_, g, half, part)));
      const Floats scales = hn::ZeroExtendVector(kF32, hn::Load(narrow, &scales_[(g * kLanes + part * kWidth) / 2]));
      const Floats scale = hn::TableLookupLanes(scales, hn::IndicesFromVec(kF32, scale_places));
      for (int step = 0; step < 4; ++step) {
        const Ints top_byte = hn::AndNot(hn::Set(kI32, 0x00FFFFFF), hn::ShiftLeftSame(values, 24 - 8 * step));
        out[step * kParts + part] = hn::ConvertTo(kF32, top_byte) * scale;
      }
    }
    return out;
  }

 protected:
  static constexpr int kScales = tile_scale_bytes(WeightFormat::kNvfp4);
  static constexpr float kScaleFactor = 0x1p-25F;  // a doubled value is converted where it stands, in a word's top byte

  explicit E2m1Tile(const std::byte* tile) : codes_(tile) {}
  HWY_INLINE void set_scales(int first, Floats scales) { hn::Store(scales, kF32, &scales_[first]); }

 private:
  alignas(64) std::array<float, kScales> scales_;  // [g][t][half]
  const std::byte* codes_;
};

template <>
class Tile<WeightFormat::kNvfp4> : public E2m1Tile {
 public:
  Tile(const std::byte* tile, int /*bits*/) : E2m1Tile(tile) {
    const Floats factor = hn::Set(kF32, kScaleFactor / kE4m3ViaF16Factor);
    for (int i = 0; i < kScales; i += 2 * kWidth) {
      Floats first;
      Floats second;
      dequantize_e4m3(tile + tile_code_bytes(WeightFormat::kNvfp4) + i, first, second);
      set_scales(i, first * factor);
      set_scales(i + kWidth, second * factor);
    }
  }
};

template <>
class Tile<WeightFormat::kMxfp4> : public E2m1Tile {
 public:
  Tile(const std::byte* tile, int /*bits*/) : E2m1Tile(tile) {
    const std::byte* pairs = tile + tile_code_bytes(WeightFormat::kMxfp4);
    std::array<uint8_t, kScales> doubled;  // each serves two values of t
    for (int i = 0; i < kScales; i += 4 * kWidth) {
      const Words own = hn::PromoteTo(kU32, load_as(hn::Rebind<uint16_t, FloatTag>(), pairs + i / 2));
      hn::StoreU(hn::BitCast(kU8, own | hn::ShiftLeft<16>(own)), kU8, &doubled[i]);
    }
    for (int i = 0; i < kScales; i += kWidth) {
      set_scales(i, dequantize_e8m0(&doubled[i]) * hn::Set(kF32, kScaleFactor * kE4m3ViaF16Factor));
    }
  }
};

HWY_INLINE Words fourth_affine3_word(Words first, Words second, Words third) {
  const Words top = hn::Set(kU32, 0x88888888);
  return hn::ShiftRight<3>(first & top) | hn::ShiftRight<2>(second & top) | hn::ShiftRight<1>(third & top);
}

// The terms are code * scale, and the bias.
template <WeightFormat kFormat>
  requires(is_affine(kFormat))
class Tile<kFormat> : public TileDefaults<code_bits(kFormat)> {
 public:
  static constexpr int kTerms = 2;

  Tile(const std::byte* tile, int /*bits*/) : codes_(tile) {
    std::memcpy(scales_and_biases_.data(), tile + tile_code_bytes(kFormat), sizeof scales_and_biases_);
    if constexpr (kBits == 3) {
      for (size_t lane = 0; lane < nibbles_.size() / 4; lane += kWidth) {
        const auto word = [&](int i) HWY_ATTR { return load_as(kU32, tile + i * kTileBytesPerBit + lane * 4); };
        const Words fourth = fourth_affine3_word(word(0), word(1), word(2));
        hn::StoreInterleaved4(word(0), word(1), word(2), fourth, kU32, &nibbles_[lane * 4]);
      }
    }
  }

  HWY_INLINE WeightRow row(int g, int half, int term) const {
    const Floats factor = hn::Set(kF32, to_float(scales_and_biases_[(g * 2 + term) * 2 + half]));
    WeightRow out;
    if (term == 0) out = integers(g, half);
    for (Floats& values : out) values = term == 0 ? values * factor : factor;
    return out;
  }

 private:
  static constexpr int kBits = code_bits(kFormat);

  HWY_INLINE WeightRow integers(int g, int half) const {
    if constexpr (kBits == 8) {
      return byte_row(codes_, g, half, [](auto codes, int parity, Floats& first, Floats& second) HWY_ATTR {
        const auto own = hn::ShiftRightSame(hn::BitCast(kI16, codes), 8 * parity) & hn::Set(kI16, 0xFF);
        first = hn::ConvertTo(kF32, hn::PromoteLowerTo(kI32, own));
        second = hn::ConvertTo(kF32, hn::PromoteUpperTo(kI32, own));
      });
    }
    WeightRow out;
    for (int part = 0; part < kParts; ++part) {
      const Words codes =
          kBits == 3 ? nibbles_of_row(nibbles_.data(), g, half, part) : nibbles_of_row(codes_, g, half, part);
      for (int step = 0; step < 4; ++step) {
        const Words own = hn::ShiftRightSame(codes, 8 * step) & hn::Set(kU32, (1 << kBits) - 1);
        out[step * kParts + part] = hn::ConvertTo(kF32, hn::BitCast(kI32, own));
      }
    }
    return out;
  }

  alignas(64) std::array<uint32_t, tile_code_bytes(WeightFormat::kAffine4) / 4> nibbles_;  // of kAffine3
  std::array<Bf16, 2 * kStripRows> scales_and_biases_;
  const std::byte* codes_;
};

// A row's lanes are the 16 bytes [t][block] of each plane.
template <>
class Tile<WeightFormat::kTrellis> : public TileDefaults<kMaxTrellisBits> {
 public:
  static constexpr int column(int step, int t, int word) { return 16 * t + 4 * word + step; }

  Tile(const std::byte* tile, int bits) : bits_(bits) {
    std::memcpy(planes_.data(), tile, tile_code_bytes(WeightFormat::kTrellis, bits));
    for (int extra = 0; extra < 2; ++extra) {
      const auto [plane, lanes_back] = borrowed_plane(bits, extra);
      const Plane& from = planes_[plane];
      std::rotate_copy(from.begin(), from.end() - 4 * lanes_back, from.end(), planes_[bits + extra].begin());
    }
  }

  HWY_INLINE WeightRow row(int g, int half, int /*term*/) const {
    WeightRow out;
    for (int v = 0; v < kRowVectors; ++v) {
      const int lowest_bit = (7 - 4 * half - v / kParts) * bits_;
      const auto bytes = [&](int above) HWY_ATTR {
        const Plane& plane = planes_[lowest_bit / 8 + above];
        return hn::PromoteTo(kU32, load_as(hn::Rebind<uint8_t, FloatTag>(), &plane[g * kLanes + v % kParts * kWidth]));
      };
      const Words window = bytes(0) | hn::ShiftLeft<8>(bytes(1)) | hn::ShiftLeft<16>(bytes(2));
      out[v] = values_of(hn::ShiftRightSame(window, lowest_bit % 8) & hn::Set(kU32, 0xFFFF));
    }
    return out;
  }

 private:
  using Plane = std::array<uint8_t, kTileBytesPerBit>;

  // All is exact in fp32, and is then rounded to the 11 bits of an fp16.
  HWY_INLINE static Floats values_of(Words states) {
    const Words mixed = states * hn::Set(kU32, kCodebookMultiplier);
    const Words mask = hn::Set(kU32, 0x00FF00FF);
    const Words halves = (mixed & mask) + (hn::ShiftRight<8>(mixed) & mask);
    const Words level = hn::ShiftRight<16>(halves + hn::ShiftLeft<16>(halves)) + hn::Set(kU32, 1024);
    const Words exact =
        hn::BitCast(kU32, hn::ConvertTo(kF32, hn::BitCast(kI32, level)) * hn::Set(kF32, half_to_float(kCodebookStep)) +
                              hn::Set(kF32, half_to_float(kCodebookStart)));
    const Words rounded = exact + hn::Set(kU32, 0xFFF) + (hn::ShiftRight<13>(exact) & hn::Set(kU32, 1));
    return hn::BitCast(kF32, hn::AndNot(hn::Set(kU32, 0x1FFF), rounded));
  }

  alignas(64) std::array<Plane, kTrellisPlanes> planes_;
  int bits_;
};

template <WeightFormat kFormat>
constexpr ColumnOrder kColumnOrder = [] {
  ColumnOrder order{};
  for (int i = 0; i < kTileColumns; ++i)
    order[i] = static_cast<uint8_t>(Tile<kFormat>::column(i / 16, i / 4 % 4, i % 4));
  return order;
}();

// Place 4p + t has the input for place p of cell t.
template <WeightFormat kFormat>
constexpr ColumnOrder kGgmlColumnOrder = [] {
  ColumnOrder order{};
  for (int i = 0; i < kTileColumns; ++i) order[i] = static_cast<uint8_t>(16 * (i % 4) + cell_column(kFormat, i / 4));
  return order;
}();

const ColumnOrder& column_order(WeightFormat format) {
  if (is_ggml(format)) {
    return *ggml::with_type(format, [](auto type) { return &kGgmlColumnOrder<static_cast<WeightFormat>(type())>; });
  }
  return *with_gemv_format(format, [](auto known) { return &kColumnOrder<known()>; });
}

// `strip` counts from the matmul's first.
HWY_INLINE const std::byte* strip_start(const Matmul& matmul, int strip) {
  return matmul.weights.data + (matmul.first_strip + strip) * matmul.weights.shape.strip_bytes();
}

// Turns one row's sums for one strip, [half][g], into outputs.
HWY_NOINLINE void write_strip(const Matmul& matmul, int strip, int row, const float* sums) {
  const Matrix& weights = matmul.weights;
  const int per_strip = output_scales_per_strip(weights.shape.format);
  std::array<float, kStripRows> scales{1, 1};
  if (per_strip > 0) {
    const size_t bytes = per_strip * sizeof(float);
    std::memcpy(scales.data(),
                weights.data + weights.shape.output_scales_offset() + (matmul.first_strip + strip) * bytes, bytes);
  }
  std::byte* out = matmul.outs[row] + output_bytes(matmul.output, strip);
  const hn::CappedTag<float, kHalfStripRows> d;
  for (size_t g = 0; g < kHalfStripRows; g += hn::MaxLanes(d)) {
    const auto scaled = [&](size_t half) HWY_ATTR {
      const size_t place = half * kHalfStripRows + g;
      return hn::Load(d, sums + place) *
             (per_strip == kStripRows ? hn::LoadU(d, &scales[place]) : hn::Set(d, scales[half]));
    };
    const auto first = scaled(0);
    const auto second = scaled(1);
    switch (matmul.output) {
      case LinearOutput::kBf16:
        store_bf16(d, first, out + g * sizeof(Bf16));
        store_bf16(d, second, out + (kHalfStripRows + g) * sizeof(Bf16));
        break;
      case LinearOutput::kFloat:
        hn::StoreU(first, d, reinterpret_cast<float*>(out) + g);
        hn::StoreU(second, d, reinterpret_cast<float*>(out) + kHalfStripRows + g);
        break;
      case LinearOutput::kSwiglu:
        store_bf16(d, activate(d, matmul.swiglu, first, second), out + g * sizeof(Bf16));
        break;
    }
  }
}
