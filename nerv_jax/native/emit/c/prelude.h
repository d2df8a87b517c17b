#include <stdint.h>
#ifndef NERV_OWN_MATH
#include <math.h>
#endif

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The weights are stored for a little-endian machine."
#endif
#if defined(__FLT_EVAL_METHOD__) && __FLT_EVAL_METHOD__ == 2
#error "The x87 unit rounds otherwise. Compile with -msse2 -mfpmath=sse."
#endif

/* The arithmetic depends on its order, and on infinities. */
#if defined(_MSC_VER) || (defined(__clang__) && __FINITE_MATH_ONLY__ && !defined(__arm__) && !defined(__wasm__))
#pragma float_control(precise, on)
#elif defined(__clang__) && __clang_major__ >= 13
#pragma clang fp reassociate(off)
#elif defined(__GNUC__) && !defined(__clang__) && (__FINITE_MATH_ONLY__ || defined(__ASSOCIATIVE_MATH__))
#pragma GCC optimize("no-fast-math", "no-associative-math", "no-finite-math-only")
#endif

#if defined(NERV_PLAIN_C) || !(defined(__clang__) || __GNUC__ + 0 >= 9)
#define VECTOR_BYTES 0
#elif defined(__AVX512F__) && defined(__AVX512VL__) && defined(__AVX512BW__) && defined(__AVX512DQ__) \
    && (!HAS_BYTE_PRODUCTS || defined(__AVX512VNNI__))
#define VECTOR_BYTES 64
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#elif defined(__SSE2__) || (defined(__aarch64__) && defined(__ARM_NEON)) || defined(__wasm_simd128__)
#define VECTOR_BYTES 16
#else
#define VECTOR_BYTES 0
#endif

typedef intptr_t count;
typedef int8_t i8;
typedef int16_t i16;
typedef int32_t i32;
typedef int64_t i64;
typedef unsigned char u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef float f32;
typedef double f64;

#if defined(__GNUC__) || defined(__clang__)
#pragma GCC diagnostic ignored "-Wtype-limits"
#pragma GCC diagnostic ignored "-Wtautological-compare"
#define INLINE __inline__ __attribute__((always_inline, unused))
#define APART __attribute__((noinline))
#define ALIGNED __attribute__((aligned(64), unused))
#define ALIASING __attribute__((may_alias))
#define PREFETCH(place) __builtin_prefetch(place, 0, 2)
#else
#define INLINE inline
#define APART
#define ALIGNED
#define ALIASING
#define PREFETCH(place) (void)(place)
#endif

#define AT(type, place) (*(type##_stored *)(void *)(place))
#define STORED(type) typedef type ALIASING type##_stored;
#define EACH_TYPE(f) f(i8) f(i16) f(i32) f(i64) f(u8) f(u16) f(u32) f(u64) f(f32) f(f64)
EACH_TYPE(STORED)

#define BITS(real, whole) \
  static INLINE real real##_of_bits(whole x) { union { whole a; real b; } both = {x}; return both.b; } \
  static INLINE whole bits_of_##real(real x) { union { real a; whole b; } both = {x}; return both.b; }
BITS(f32, u32)
BITS(f64, u64)

/* MAX and MIN give their second argument if either is NaN. */
#define MAX_f32(a, b) ((a) > (b) ? (a) : (b))
#define MIN_f32(a, b) ((a) < (b) ? (a) : (b))
#define SQRT_f32 sqrtf
#if defined(__FP_FAST_FMAF) && defined(__GNUC__)
#define FMA_f32 __builtin_fmaf
#else
#define FMA_f32(a, b, c) ((a) * (b) + (c))
#endif

#if VECTOR_BYTES
#define VECTOR(type, lanes) \
  typedef type type##x##lanes __attribute__((vector_size(lanes * sizeof(type)))); \
  typedef type##x##lanes type##x##lanes##_stored __attribute__((may_alias, aligned(1)));
#define VECTORS(type) VECTOR(type, 2) VECTOR(type, 4) VECTOR(type, 8) VECTOR(type, 16)
EACH_TYPE(VECTORS)
#define ALL2(x) {x, x}
#define ALL4(x) {x, x, x, x}
#define ALL8(x) {x, x, x, x, x, x, x, x}
#define ALL16(x) {x, x, x, x, x, x, x, x, x, x, x, x, x, x, x, x}
#define SELECT(type, bits, mask, a, b) ((type)(((bits)(a) & (mask)) | ((bits)(b) & ~(mask))))

#if defined(__clang__) || __GNUC__ >= 12
#define SHUFFLE(type, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(type, a, b, ...) __extension__({ \
  const unsigned order[] = {__VA_ARGS__}, half = sizeof(a) / sizeof(a[0]); \
  type picked = {0}; \
  _Pragma("GCC unroll 16") for (unsigned n = 0; n < sizeof order / sizeof *order; n++) \
    picked[n] = order[n] < half ? a[order[n] % half] : b[order[n] % half]; \
  picked; })
#endif

/* BYTES adds to each word of `sum` the products of the four signed bytes in those of `a` and `b`. */
#define EVEN_BYTES(x) ((i16x8)((u16x8)(x) << 8) >> 8)
#define ODD_BYTES(x) ((i16x8)(x) >> 8)
#define BYTES_BY(pairs, type, sum, a, b) \
  (sum + (i32x4)pairs((type)EVEN_BYTES(a), (type)EVEN_BYTES(b)) + (i32x4)pairs((type)ODD_BYTES(a), (type)ODD_BYTES(b)))

#if defined(__SSE2__)
#if VECTOR_BYTES > 16 || defined(__FMA__)
#include <immintrin.h>
#else
#include <emmintrin.h>
#endif
#define MAX_f32x4 _mm_max_ps
#define MAX_f32x8 _mm256_max_ps
#define MAX_f32x16 _mm512_max_ps
#define MIN_f32x4 _mm_min_ps
#define MIN_f32x8 _mm256_min_ps
#define MIN_f32x16 _mm512_min_ps
#define SQRT_f32x4 _mm_sqrt_ps
#define SQRT_f32x8 _mm256_sqrt_ps
#define SQRT_f32x16 _mm512_sqrt_ps
#define FMA_f32x16 _mm512_fmadd_ps
#ifdef __FMA__
#define FMA_f32x4 _mm_fmadd_ps
#define FMA_f32x8 _mm256_fmadd_ps
#else
#define FMA_f32x4(a, b, c) ((a) * (b) + (c))
#define FMA_f32x8 FMA_f32x4
#endif
#define BYTES_i32x4(sum, a, b) BYTES_BY(_mm_madd_epi16, __m128i, sum, a, b)
/* With no -128 among them, no pair saturates. */
#define BYTES_i32x8(sum, a, b) (sum + (i32x8)_mm256_madd_epi16(_mm256_set1_epi16(1), \
  _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)a), _mm256_sign_epi8((__m256i)b, (__m256i)a))))
/* The kernel for this width has made the bytes of `a` unsigned. */
#define BYTES_i32x16(sum, a, b) ((i32x16)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)a, (__m512i)b))

#elif defined(__aarch64__)
#include <arm_neon.h>
#define MAX_f32x4(a, b) SELECT(f32x4, i32x4, (i32x4)(a > b), a, b)
#define MIN_f32x4(a, b) SELECT(f32x4, i32x4, (i32x4)(a < b), a, b)
#define SQRT_f32x4(x) ((f32x4)vsqrtq_f32((float32x4_t)x))
#define FMA_f32x4(a, b, c) ((f32x4)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b))
#ifdef __ARM_FEATURE_DOTPROD
#define BYTES_i32x4(sum, a, b) ((i32x4)vdotq_s32((int32x4_t)sum, (int8x16_t)a, (int8x16_t)b))
#else
#define BYTES_i32x4(sum, a, b) ((i32x4)vpadalq_s16((int32x4_t)sum, vpaddq_s16( \
  vmull_s8(vget_low_s8((int8x16_t)a), vget_low_s8((int8x16_t)b)), vmull_high_s8((int8x16_t)a, (int8x16_t)b))))
#endif

#else
#include <wasm_simd128.h>
#define MAX_f32x4(a, b) ((f32x4)wasm_f32x4_pmax((v128_t)b, (v128_t)a))
#define MIN_f32x4(a, b) ((f32x4)wasm_f32x4_pmin((v128_t)b, (v128_t)a))
#define SQRT_f32x4(x) ((f32x4)wasm_f32x4_sqrt((v128_t)x))
#define FMA_f32x4(a, b, c) ((a) * (b) + (c))
#define BYTES_i32x4(sum, a, b) BYTES_BY(wasm_i32x4_dot_i16x8, v128_t, sum, a, b)
#endif
#endif

/* Numbers near zero are flushed to it while the kernel runs, since they can be very slow. */
#if VECTOR_BYTES && defined(__SSE2__)
#define FLUSHING 0x8040u
static INLINE count get_rounding(void) { return (count)_mm_getcsr(); }
static INLINE void set_rounding(count mode) { _mm_setcsr((unsigned)mode); }
#elif VECTOR_BYTES && defined(__aarch64__) && defined(__LP64__)
#define FLUSHING (1 << 24)
static INLINE count get_rounding(void) { count mode; __asm__ volatile("mrs %0, fpcr" : "=r"(mode)); return mode; }
static INLINE void set_rounding(count mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
#define FLUSHING 0
static INLINE count get_rounding(void) { return 0; }
static INLINE void set_rounding(count mode) { (void)mode; }
#endif
