// Values whose element type is known only at run time.
#pragma once

#include "core/params.hpp"
#include "ptx/math.cuh"

namespace truetile::kernels {

// Calls body<element>().
template <class Body>
TT_DEVICE void with_element(Element element, Body body) {
  if (element == Element::bfloat16) return body.template operator()<Element::bfloat16>();
  if (element == Element::float16) return body.template operator()<Element::float16>();
  body.template operator()<Element::float32>();
}

template <Element kElement>
TT_DEVICE auto narrowed(float value) {
  if constexpr (kElement == Element::float32) {
    return value;
  } else {
    return static_cast<u16>(ptx::pack<kElement>(value, 0));
  }
}

template <Element kElement>
using Stored = decltype(narrowed<kElement>(0));

template <Element kElement>
TT_DEVICE float widened(Stored<kElement> value) {
  if constexpr (kElement == Element::float32) {
    return value;
  } else {
    return ptx::widen(value, kElement);
  }
}

TT_DEVICE const void* address_of(const HeadTable& table, int batch, int head) {
  const i64 index = batch * table.batch_stride + head * table.head_stride;
  return static_cast<const u16*>(table.data) +
         (table.element == Element::float32 ? 2 * index : index);
}

TT_DEVICE float float_at(const void* data, i64 index, Element element) {
  if (element == Element::float32) return static_cast<const float*>(data)[index];
  return ptx::widen(static_cast<const u16*>(data)[index], element);
}

TT_DEVICE float lookup(const HeadTable& table, int batch, int head) {
  return float_at(table.data, batch * table.batch_stride + head * table.head_stride, table.element);
}

// NaN for a scale that is not positive and finite.
TT_DEVICE float value_of(const HeadScale& factor, int sequence, int kv_head) {
  if (factor.table.data == nullptr) return factor.constant;
  const float scale = factor.constant * lookup(factor.table, sequence, kv_head);
  return scale > 0 && scale < ptx::infinity() ? scale : ptx::nan();
}

// Loads and stores a few consecutive values of any dtype and alignment, as floats.
struct alignas(16) Chunk {
  float values[kChunkColumns];
};

// Moves chunks in one ChunkFormat. A chunk may reach past the `columns` that are left in its row;
// those read as 0.
template <Element kElement, bool kAligned>
struct Access {
  static constexpr bool kWide = kElement == Element::float32;

  static TT_DEVICE Chunk load(const char* address, i64 stride, int columns) {
    Chunk chunk;
    if constexpr (kAligned && kWide) {
      chunk = *reinterpret_cast<const Chunk*>(address);
    } else if constexpr (kAligned) {
      const uint4 words = *reinterpret_cast<const uint4*>(address);
      const u32 pairs[] = {words.x, words.y, words.z, words.w};
#pragma unroll
      for (int i = 0; i < kChunkColumns; ++i) {
        chunk.values[i] = ptx::widen(static_cast<u16>(pairs[i / 2] >> (i % 2 * 16)), kElement);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kChunkColumns; ++i, address += stride) {
        chunk.values[i] = i < columns ? load_element(address) : 0;
      }
    }
    return chunk;
  }

  static TT_DEVICE void store(char* address, i64 stride, int columns, const Chunk& chunk) {
    if constexpr (kAligned && kWide) {
      *reinterpret_cast<Chunk*>(address) = chunk;
    } else if constexpr (kAligned) {
      const auto pair = [&](int i) {
        return ptx::pack<kElement>(chunk.values[i], chunk.values[i + 1]);
      };
      *reinterpret_cast<uint4*>(address) = uint4{pair(0), pair(2), pair(4), pair(6)};
    } else {
#pragma unroll
      for (int i = 0; i < kChunkColumns; ++i, address += stride) {
        if (i < columns)
          *reinterpret_cast<Stored<kElement>*>(address) = narrowed<kElement>(chunk.values[i]);
      }
    }
  }

 private:
  static TT_DEVICE float load_element(const char* address) {
    return widened<kElement>(*reinterpret_cast<const Stored<kElement>*>(address));
  }
};

// Calls body(Access). Branching outside a loop lets its loads overlap.
template <class Body>
TT_DEVICE void with_access(ChunkFormat format, Body body) {
  with_element(format.element, [&]<Element kElement>() {
    if (format.aligned) return body(Access<kElement, true>{});
    return body(Access<kElement, false>{});
  });
}

}  // namespace truetile::kernels
