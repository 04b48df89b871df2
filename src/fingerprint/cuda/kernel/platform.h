// All that differs between a GPU and the host. The host runs the threads of a block one after another.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

constexpr u32 LANES = 32;
constexpr u32 WARPS = 8;
constexpr u32 THREADS = WARPS * LANES;

// What a thread loads with one instruction.
template <class Element> struct alignas(16) Vector {
  Element at[4];
};

#ifdef __CUDACC_RTC__

#define INLINE __forceinline__
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define STATIC_DATA __device__ const

// Runs `phase` in every thread of the block, and waits for them all.
template <class Phase> INLINE void each_thread(Phase phase) {
  phase(threadIdx.x);
  __syncthreads();
}

// The shuffle tells the compiler that all lanes agree, so it keeps what follows from the warp in one register.
INLINE u32 warp_of(u32 thread) { return __shfl_sync(0xffffffff, thread / LANES, 0); }

// Combines the values of a warp's lanes, in a fixed order. Every lane must call it, and `total` must still be
// the identity.
template <class Value, class Combine> INLINE void fold_lanes(Value &total, Value value, Combine combine) {
  UNROLLED for (u32 distance = LANES / 2; distance > 0; distance /= 2)
    value = combine(value, __shfl_down_sync(0xffffffff, value, distance));
  if (threadIdx.x % LANES == 0)
    total = value;
}

// The tensor is not written while the kernel runs, so it may come through the read-only cache.
INLINE Vector<u32> load_words(const u8 *address) {
  uint4 words = __ldg(reinterpret_cast<const uint4 *>(address));
  return {{words.x, words.y, words.z, words.w}};
}

// The compiler makes one instruction of this form, and two or three of any other.
INLINE u64 plus_product(u64 sum, u32 a, u32 b) {
  asm("{ .reg .u32 low, high; mov.b64 {low, high}, %0;"
      "mad.lo.cc.u32 low, %1, %2, low; madc.hi.u32 high, %1, %2, high;"
      "mov.b64 %0, {low, high}; }"
      : "+l"(sum)
      : "r"(a), "r"(b));
  return sum;
}

// The bits of the value of `SIZE` bytes that lies `count * stride` bytes further on.
template <u32 SIZE> INLINE u32 load_value(const u8 *first, u32 count, u32 stride) {
  u64 address = plus_product(reinterpret_cast<u64>(first), count, stride);
  u32 bits;
  if (SIZE == 1)
    asm volatile("ld.global.nc.u8 %0, [%1];" : "=r"(bits) : "l"(address));
  else if (SIZE == 2)
    asm volatile("ld.global.nc.u16 %0, [%1];" : "=r"(bits) : "l"(address));
  else
    asm volatile("ld.global.nc.u32 %0, [%1];" : "=r"(bits) : "l"(address));
  return bits;
}

// The entry of a table in shared memory for the byte at this place in a word. A dot product of bytes finds it.
INLINE float look_up(const float *table, u32 word, u32 place) {
#if __CUDA_ARCH__ >= 610
  u32 address = __dp4a(word, 4u << 8 * place, u32(__cvta_generic_to_shared(table)));
  return *static_cast<const float *>(__cvta_shared_to_generic(address));
#else
  return table[word >> 8 * place & 0xff];
#endif
}

// These take one instruction each. Written as shifts, they are merged with their neighbours into more.
INLINE u32 join_high_halves(u32 low, u32 high) { return __byte_perm(low, high, 0x7632); }
INLINE u32 join_bytes(u32 low, u32 high) { return __byte_perm(low, high, 0x1140); }
INLINE u32 join_halves(u32 low, u32 high) { return __byte_perm(low, high, 0x5410); }

// What another block wrote is read past this processor's own cache, which may hold an older value.
INLINE u64 load_from_other_block(const u64 *address) { return __ldcg(address); }

// Orders this thread's accesses for the other blocks.
INLINE void fence() { __threadfence(); }

// True for the last of `count` callers, who leaves the counter at zero again.
INLINE bool is_last_to_arrive(u32 *counter, u32 count) { return atomicInc(counter, count - 1) == count - 1; }

INLINE float float_from_bits(u32 bits) { return __uint_as_float(bits); }
INLINE u32 bits_of(float value) { return __float_as_uint(value); }
INLINE double double_from_bits(u64 bits) { return __longlong_as_double(bits); }
INLINE u64 bits_of(double value) { return __double_as_longlong(value); }
INLINE float least(float a, float b) { return fminf(a, b); }
INLINE float largest(float a, float b) { return fmaxf(a, b); }

INLINE float widen_float16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

#else

#define INLINE inline __attribute__((always_inline))
#define UNROLLED
#define ROLLED
#define STATIC_DATA const

template <class Phase> INLINE void each_thread(Phase phase) {
  for (u32 thread = 0; thread < THREADS; thread++)
    phase(thread);
}

INLINE u32 warp_of(u32 thread) { return thread / LANES; }

template <class Value, class Combine> INLINE void fold_lanes(Value &total, Value value, Combine combine) {
  total = combine(total, value);
}

template <class To, class From> INLINE To with_bits_of(const From *from) {
  To to;
  __builtin_memcpy(&to, from, sizeof to);
  return to;
}

INLINE Vector<u32> load_words(const u8 *address) { return with_bits_of<Vector<u32>>(address); }
INLINE u64 plus_product(u64 sum, u32 a, u32 b) { return sum + u64(a) * b; }

template <u32 SIZE> INLINE u32 load_value(const u8 *first, u32 count, u32 stride) {
  u32 bits = 0;
  __builtin_memcpy(&bits, first + u64(count) * stride, SIZE);
  return bits;
}

INLINE float look_up(const float *table, u32 word, u32 place) { return table[word >> 8 * place & 0xff]; }
INLINE u32 join_high_halves(u32 low, u32 high) { return low >> 16 | (high & 0xffff0000); }
INLINE u32 join_bytes(u32 low, u32 high) { return low | high << 8; }
INLINE u32 join_halves(u32 low, u32 high) { return low | high << 16; }
INLINE u64 load_from_other_block(const u64 *address) { return *address; }
INLINE void fence() {}

INLINE bool is_last_to_arrive(u32 *counter, u32 count) {
  *counter = (*counter + 1) % count;
  return *counter == 0;
}

INLINE float float_from_bits(u32 bits) { return with_bits_of<float>(&bits); }
INLINE u32 bits_of(float value) { return with_bits_of<u32>(&value); }
INLINE double double_from_bits(u64 bits) { return with_bits_of<double>(&bits); }
INLINE u64 bits_of(double value) { return with_bits_of<u64>(&value); }
INLINE float least(float a, float b) { return b < a ? b : a; }
INLINE float largest(float a, float b) { return b > a ? b : a; }

INLINE float widen_float16(u16 bits) {
  u32 magnitude = bits & 0x7fff, sign = u32(bits & 0x8000) << 16;
  if (magnitude < 0x0400)
    return float_from_bits(sign | bits_of(magnitude * 0x1p-24f));
  return float_from_bits(sign | (magnitude >= 0x7c00 ? magnitude << 13 | 0x7f800000 : (magnitude << 13) + (112 << 23)));
}

#endif

INLINE double infinity() { return double_from_bits(0x7ffull << 52); }
INLINE double magnitude_of(double value) { return double_from_bits(bits_of(value) << 1 >> 1); }
INLINE bool is_finite(double value) { return magnitude_of(value) < infinity(); }

template <bool IS_BFLOAT16> INLINE float widen_half(u32 word, u32 place) {
  if (IS_BFLOAT16)
    return float_from_bits(place ? word & 0xffff0000 : word << 16);
  return widen_float16(place ? word >> 16 : word);
}

// The extremes of 16-bit floats that come two to a word. They pass over a NaN.
template <bool IS_BFLOAT16> class PairedExtremes {
#if __CUDA_ARCH__ >= 800
  static constexpr u32 INFINITIES = IS_BFLOAT16 ? 0x7f807f80 : 0x7c007c00;
  u32 mins = INFINITIES, maxes = INFINITIES | 0x80008000;

public:
  INLINE void add(u32 pair) {
    if (IS_BFLOAT16) {
      asm("min.bf16x2 %0, %0, %1;" : "+r"(mins) : "r"(pair));
      asm("max.bf16x2 %0, %0, %1;" : "+r"(maxes) : "r"(pair));
    } else {
      asm("min.f16x2 %0, %0, %1;" : "+r"(mins) : "r"(pair));
      asm("max.f16x2 %0, %0, %1;" : "+r"(maxes) : "r"(pair));
    }
  }
  INLINE float min() const { return least(widen_half<IS_BFLOAT16>(mins, 0), widen_half<IS_BFLOAT16>(mins, 1)); }
  INLINE float max() const { return largest(widen_half<IS_BFLOAT16>(maxes, 0), widen_half<IS_BFLOAT16>(maxes, 1)); }
#else
  float lowest = infinity(), highest = -infinity();

public:
  INLINE void add(u32 pair) {
    UNROLLED for (u32 place = 0; place < 2; place++) {
      lowest = least(lowest, widen_half<IS_BFLOAT16>(pair, place));
      highest = largest(highest, widen_half<IS_BFLOAT16>(pair, place));
    }
  }
  INLINE float min() const { return lowest; }
  INLINE float max() const { return highest; }
#endif
};
