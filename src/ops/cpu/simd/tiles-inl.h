// Reading the tiles of ops/matrix.h, and writing a strip's outputs.

constexpr int kRowVectors = kTileColumns / kWidth;
constexpr int kTileRowBytes = 64;  // every format stores its codes in lines of this length

// Far enough ahead to cover the memory's latency. A prefetch past the end of a matrix is harmless.
constexpr int kPrefetchBytes = 8192;

// A tile's row, exactly, in the order of decoded_columns.
using DecodedRow = std::array<Floats, kRowVectors>;

// Two vectors of E4M3 values times kWidenedE4m3Factor, from their codes as signed bytes times 128.
HWY_INLINE void widen_shifted_e4m3(hn::Vec<decltype(kI16)> shifted, Floats& first, Floats& second) {
  const auto bits = hn::AndNot(hn::Set(kI16, 0x4000), shifted);  // drops the sign's copy
  const hn::Rebind<int16_t, FloatTag> half;
  const hn::Rebind<hwy::float16_t, FloatTag> binary16;
  first = hn::PromoteTo(kF32, hn::BitCast(binary16, hn::LowerHalf(half, bits)));
  second = hn::PromoteTo(kF32, hn::BitCast(binary16, hn::UpperHalf(half, bits)));
}

HWY_INLINE void widen_e4m3(const std::byte* codes, Floats& first, Floats& second) {
  const auto extended = hn::PromoteTo(kI16, load_as(hn::Rebind<int8_t, decltype(kI16)>(), codes));
  widen_shifted_e4m3(hn::ShiftLeft<7>(extended), first, second);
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

template <WeightFormat kFormat>
class Tile;

template <>
class Tile<WeightFormat::kBf16> {
 public:
  explicit Tile(const std::byte* tile) : codes_(tile) {}

  HWY_INLINE DecodedRow row(int g, int half) const {
    DecodedRow out;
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

template <>
class Tile<WeightFormat::kMxfp8> {
 public:
  explicit Tile(const std::byte* tile) : codes_(tile) {
    const std::byte* scales = tile + tile_code_bytes(WeightFormat::kMxfp8);
    for (size_t i = 0; i < scales_.size(); i += kWidth) {
      const Words exponents = hn::PromoteTo(kU32, load_as(hn::Rebind<uint8_t, FloatTag>(), scales + i));
      // The 8 makes up for kWidenedE4m3Factor, and leaves no scale subnormal.
      hn::Store(hn::BitCast(kF32, hn::ShiftLeft<23>(exponents + hn::Set(kU32, 8))), kF32, &scales_[i]);
    }
  }

  HWY_INLINE DecodedRow row(int g, int half) const {
    const std::byte* line = codes_ + (half * kHalfStripRows + g) * kTileRowBytes;
    DecodedRow out;
    for (int part = 0; part < kParts; ++part) {
      const auto codes = load_as(kI8, line + part * sizeof(Bytes));
      for (int parity = 0; parity < 2; ++parity) {
        // One multiply picks the even or the odd bytes, extends their signs and shifts them.
        const Bytes picker = hn::BitCast(kU8, hn::Set(kU32, 0x00800080U << (8 * parity)));
        const int v = 2 * (parity * kParts + part);
        widen_shifted_e4m3(hn::SatWidenMulPairwiseAdd(kI16, picker, codes), out[v], out[v + 1]);
      }
    }
    for (int v = 0; v < kRowVectors; ++v) out[v] *= hn::Set(kF32, scales_[(g * 2 + v / kParts % 2) * 2 + half]);
    return out;
  }

 private:
  alignas(64) std::array<float, tile_scale_bytes(WeightFormat::kMxfp8)> scales_;
  const std::byte* codes_;
};

template <>
class Tile<WeightFormat::kNvfp4> {
 public:
  explicit Tile(const std::byte* tile) : codes_(tile) {
    // A doubled value is converted where it stands, in the top byte of a word.
    const Floats factor = hn::Set(kF32, 0x1p-25F / kWidenedE4m3Factor);
    for (int i = 0; i < kScales; i += 2 * kWidth) {
      Floats first;
      Floats second;
      widen_e4m3(tile + tile_code_bytes(WeightFormat::kNvfp4) + i, first, second);
      hn::Store(first * factor, kF32, &scales_[i]);
      hn::Store(second * factor, kF32, &scales_[i + kWidth]);
    }
  }

  HWY_INLINE DecodedRow row(int g, int half) const {
    const hn::Repartition<uint64_t, FloatTag> blocks;
    const hn::Half<FloatTag> narrow;
    const Words scale_places = hn::ShiftLeft<1>(hn::ShiftRight<2>(hn::Iota(kU32, 0))) + hn::Set(kU32, half);
    DecodedRow out;
    for (int part = 0; part < kParts; ++part) {
      const Words codes = load_as(kU32, codes_ + g * kTileRowBytes + part * sizeof(Words));
      const auto low = hn::BitCast(blocks, codes);
      const auto high = hn::BitCast(blocks, hn::ShiftRight<4>(codes));
      const auto own = half == 0 ? hn::InterleaveLower(blocks, low, high) : hn::InterleaveUpper(blocks, low, high);
      const Ints values = hn::BitCast(kI32, look_up_e2m1<0>(hn::BitCast(kU32, own)));
      const Floats scales = hn::ZeroExtendVector(kF32, hn::Load(narrow, &scales_[(g * kLanes + part * kWidth) / 2]));
      const Floats scale = hn::TableLookupLanes(scales, hn::IndicesFromVec(kF32, scale_places));
      for (int step = 0; step < 4; ++step) {
        const Ints top_byte = hn::AndNot(hn::Set(kI32, 0x00FFFFFF), hn::ShiftLeftSame(values, 24 - 8 * step));
        out[step * kParts + part] = hn::ConvertTo(kF32, top_byte) * scale;
      }
    }
    return out;
  }

 private:
  static constexpr int kScales = tile_scale_bytes(WeightFormat::kNvfp4);

  alignas(64) std::array<float, kScales> scales_;
  const std::byte* codes_;
};

// `strip` counts from the product's first.
HWY_INLINE const std::byte* strip_start(const Product& product, int strip) {
  return product.weights.data + (product.first_strip + strip) * product.weights.shape.strip_bytes();
}

// Turns one row's sums for one strip, [half][g], into outputs.
HWY_NOINLINE void write_strip(const Product& product, int strip, int row, const float* sums) {
  const Matrix& weights = product.weights;
  std::array<float, 2> scales{1, 1};
  if (has_output_scales(weights.shape.format)) {
    const std::byte* all_scales = weights.data + weights.shape.output_scales_offset();
    std::memcpy(scales.data(), all_scales + (product.first_strip + strip) * sizeof scales, sizeof scales);
  }
  std::byte* out = product.outs[row] + output_bytes(product.output, strip);
  const hn::CappedTag<float, kHalfStripRows> d;
  for (size_t g = 0; g < kHalfStripRows; g += hn::MaxLanes(d)) {
    const auto first = hn::Load(d, sums + g) * hn::Set(d, scales[0]);
    const auto second = hn::Load(d, sums + kHalfStripRows + g) * hn::Set(d, scales[1]);
    switch (product.output) {
      case LinearOutput::kBf16:
        store_bf16(d, first, out + g * sizeof(Bf16));
        store_bf16(d, second, out + (kHalfStripRows + g) * sizeof(Bf16));
        break;
      case LinearOutput::kFloat:
        hn::StoreU(first, d, reinterpret_cast<float*>(out) + g);
        hn::StoreU(second, d, reinterpret_cast<float*>(out) + kHalfStripRows + g);
        break;
      case LinearOutput::kSwiglu:
        store_bf16(d, activate(d, product.swiglu, first, second), out + g * sizeof(Bf16));
        break;
    }
  }
}
