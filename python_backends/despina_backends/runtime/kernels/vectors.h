/* The few operations that differ between AVX-512 with VNNI, AVX-VNNI and AVX2. All give the same bits. */
#pragma once

#include <immintrin.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __AVX512VNNI__
#define LANES 16
#else
#define LANES 8
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

/* Either may be read from any address. */
typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#if LANES == 16

INLINE Floats splat(float x) { return _mm512_set1_ps(x); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return _mm512_min_ps(a, b); }
INLINE Ints rounded(Floats x) { return (Ints)_mm512_cvtps_epi32(x); }
INLINE Floats load_bfloats(const uint16_t *at) {
    return (Floats)((Ints)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)at)) << 16);
}
INLINE Floats load_halves(const uint16_t *at) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)at)); }
INLINE void narrow(uint16_t *at, Floats x) { _mm256_storeu_si256((__m256i *)at, _mm512_cvtps_ph(x, 0)); }
INLINE Floats load_signed(const int8_t *at) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((void *)at)));
}
INLINE Ints load_bytes(const uint8_t *at) { return (Ints)_mm512_cvtepu8_epi32(_mm_loadu_si128((void *)at)); }
/* Each byte becomes the entry that it names, of the table's 16. */
INLINE Ints looked_up(const uint8_t *table, Ints bytes) {
    return (Ints)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((void *)table)), (__m512i)bytes);
}

/* A quad is four adjacent inputs, a byte each. */
INLINE void store_quads(int32_t *at, Ints x) { _mm_storeu_si128((__m128i *)at, _mm512_cvtepi32_epi8((__m512i)x)); }

#else

INLINE Floats splat(float x) { return _mm256_set1_ps(x); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE Ints rounded(Floats x) { return (Ints)_mm256_cvtps_epi32(x); }
INLINE Floats load_bfloats(const uint16_t *at) {
    return (Floats)((Ints)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)at)) << 16);
}
INLINE Floats load_halves(const uint16_t *at) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)at)); }
INLINE void narrow(uint16_t *at, Floats x) { _mm_storeu_si128((__m128i *)at, _mm256_cvtps_ph(x, 0)); }
INLINE Floats load_signed(const int8_t *at) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((void *)at)));
}
INLINE Ints load_bytes(const uint8_t *at) { return (Ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64((void *)at)); }
INLINE Ints looked_up(const uint8_t *table, Ints bytes) {
    return (Ints)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((void *)table)), (__m256i)bytes);
}

INLINE void store_quads(int32_t *at, Ints x) {
    __m128i words = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
    _mm_storel_epi64((__m128i *)at, _mm_packs_epi16(words, words));
}

#endif

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)

/* Each lane gains the products of its four weights with the quad. SPAN quads may be added before a sum is widened. */
enum { SPAN = 16 };
INLINE Ints widened(Ints sum) { return sum; }
INLINE int32_t joined(int32_t low, int32_t high) { return low + high; }
INLINE Ints add_quads(Ints sum, Ints weights, int32_t quad) {
    /* From the intrinsic, GCC 12 makes a copy of the accumulator around every instruction. */
#if LANES == 16
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(_mm512_set1_epi32(quad)));
#else
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(_mm256_set1_epi32(quad)));
#endif
    return sum;
}
/* The same, to a sum that is wide already. */
INLINE Ints add_quads_widely(Ints sum, Ints weights, int32_t quad) { return add_quads(sum, weights, quad); }

#else

/* Here a lane is two sums of 16 bits, one for each pair of a quad. They may wrap on the way. */
enum { SPAN = 8 };
INLINE Ints widened(Ints sum) { return (Ints)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1)); }
INLINE int32_t joined(int32_t low, int32_t high) { return (uint16_t)low | (uint32_t)high << 16; }
INLINE Ints add_quads(Ints sum, Ints weights, int32_t quad) {
    sum = (Ints)_mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16((__m256i)weights, _mm256_set1_epi32(quad)));
    __asm__ volatile("" : "+x"(sum)); /* Or the compiler reorders the additions, and runs out of registers. */
    return sum;
}
INLINE Ints add_quads_widely(Ints sum, Ints weights, int32_t quad) {
    sum += widened((Ints)_mm256_maddubs_epi16((__m256i)weights, _mm256_set1_epi32(quad)));
    __asm__ volatile("" : "+x"(sum));
    return sum;
}

#endif

INLINE Floats load_unsigned(const uint8_t *at) { return __builtin_convertvector(load_bytes(at), Floats); }

INLINE Ints lane_numbers(void) {
    Ints numbers;
    UNROLL for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

/* In every lane. */
INLINE Floats largest_lane(Floats x) {
    UNROLL for (int step = 1; step < LANES; step *= 2) x = larger(x, __builtin_shuffle(x, lane_numbers() ^ step));
    return x;
}

/* Added in one order at every width. */
INLINE float sum_of_sixteen(const Floats parts[16 / LANES]) {
    Floats sum = parts[0];
    UNROLL for (int part = 1; part < 16 / LANES; part++) sum += parts[part];
    UNROLL for (int step = LANES / 2; step; step /= 2) sum += __builtin_shuffle(sum, lane_numbers() ^ step);
    return sum[0];
}

/* As float16. What is beyond its range becomes its largest number, and not an infinity. */
INLINE void store_halves(uint16_t *at, Floats x) { narrow(at, larger(splat(-65504), smaller(splat(65504), x))); }

INLINE Floats magnitude(Floats x) { return (Floats)((Ints)x & INT32_MAX); }

/* Into the second cache only: fetching into the first measured slower than not at all. */
INLINE void prefetch(const void *at) { __builtin_prefetch(at, 0, 2); }

INLINE Floats choose(Ints mask, Floats yes, Floats no) { return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no)); }

/* e to the x, for x up to 87, within about one part in ten million. Below -87 it is exactly 0. */
INLINE Floats exponential(Floats x) {
    Ints is_normal = x > -87.0f;
    Ints twos = rounded(x * 1.44269504f);
    Floats whole = __builtin_convertvector(twos, Floats);
    Floats rest = multiply_add(whole, splat(2.12194440e-4f), multiply_add(whole, splat(-0.693359375f), x));
    static const float taylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
    Floats series = splat(1.0f / 5040);
    UNROLL for (int term = 0; term < 7; term++) series = multiply_add(series, rest, splat(taylor[term]));
    return (Floats)(is_normal & ((Ints)series + (twos << 23)));
}
