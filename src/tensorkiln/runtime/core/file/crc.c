/* A CRC is the message, as a polynomial over GF(2), modulo a fixed one. That is linear: pieces can
 * be reduced apart, multiplied by x to the number of bits that follow them, and added. Bit 31 of a
 * remainder holds x^0. */
#include "crc.h"

#include <stdatomic.h>
#include <string.h>

#include "../machine.h"
#include "../pool.h"

enum { TASK_BYTES = 4 << 20 };

static uint32_t times_x(uint32_t a) { return a >> 1 ^ (a & 1 ? 0xedb88320 : 0); }

static uint32_t multiply(uint32_t a, uint32_t b) {
  uint32_t product = 0;
  for (; a; a <<= 1, b = times_x(b))
    if (a >> 31) product ^= b;
  return product;
}

static uint32_t power_of_x(int64_t exponent) {
  uint32_t power = 1u << 31;
  for (uint32_t square = 1u << 30; exponent; exponent >>= 1, square = multiply(square, square))
    if (exponent & 1) power = multiply(power, square);
  return power;
}

static uint32_t append_slowly(uint32_t remainder, const uint8_t *data, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i++) {
    remainder ^= data[i];
    for (int bit = 0; bit < 8; bit++) remainder = times_x(remainder);
  }
  return remainder;
}

static uint32_t reduce_by_table(const uint8_t *data, int64_t bytes) {
  uint32_t table[256], remainder = 0;
  for (int i = 0; i < 256; i++) table[i] = append_slowly(0, &(uint8_t){(uint8_t)i}, 1);
  for (int64_t i = 0; i < bytes; i++) remainder = table[(remainder ^ data[i]) & 255] ^ remainder >> 8;
  return remainder;
}

#if defined(__x86_64__)
#include <wmmintrin.h>

static bool has_instructions(void) { return tk_has_feature("pclmul"); }

/* Carry-less products move each 16-byte lane one row on, where it is added to the data. */
__attribute__((target("pclmul"))) static uint32_t reduce(const uint8_t *data, int64_t bytes) {
  enum { LANES = 8, ROW = 16 * LANES };
  const __m128i step = _mm_set_epi64x((int64_t)power_of_x(8 * ROW - 32) << 1,
                                      (int64_t)power_of_x(8 * ROW + 32) << 1);
  __m128i lanes[LANES] = {0};
  for (; bytes >= ROW; data += ROW, bytes -= ROW)
#pragma GCC unroll 8
    for (int i = 0; i < LANES; i++)
      lanes[i] = _mm_clmulepi64_si128(lanes[i], step, 0x00) ^ _mm_clmulepi64_si128(lanes[i], step, 0x11) ^
                 _mm_loadu_si128((const __m128i *)data + i);
  uint8_t row[ROW];
  memcpy(row, lanes, ROW);
  return append_slowly(append_slowly(0, row, ROW), data, bytes);
}

#else

static bool has_instructions(void) { return tk_has_feature("crc"); }

static uint32_t reduce(const uint8_t *data, int64_t bytes) {
  uint32_t remainder = 0;
  for (uint64_t word; bytes >= 8; data += 8, bytes -= 8) {
    memcpy(&word, data, 8);
    __asm__(".arch_extension crc\n\tcrc32x %w0, %w0, %x1" : "+r"(remainder) : "r"(word));
  }
  return append_slowly(remainder, data, bytes);
}

#endif

typedef struct {
  const uint8_t *data;
  int64_t bytes;
  _Atomic uint32_t *sum;
} message;

static void add_piece(const void *closure, int64_t begin, int64_t end, int64_t worker) {
  (void)worker;
  const message *whole = closure;
  begin *= TASK_BYTES;
  end = end * TASK_BYTES < whole->bytes ? end * TASK_BYTES : whole->bytes;
  uint32_t remainder = (has_instructions() ? reduce : reduce_by_table)(whole->data + begin, end - begin);
  *whole->sum ^= multiply(remainder, power_of_x(8 * (whole->bytes - end)));
}

uint32_t tk_crc32(const void *data, int64_t bytes, int64_t threads) {
  _Atomic uint32_t sum = multiply(~0u, power_of_x(8 * bytes)); /* ZIP starts from all ones. */
  message whole = {data, bytes, &sum};
  int64_t tasks = (bytes + TASK_BYTES - 1) / TASK_BYTES;
  tk_team *team = tasks > 1 && threads > 1 ? tk_pool_enter(0) : NULL;
  if (team) {
    tk_pool_launch(team, add_piece, &whole, tasks, threads);
    tk_pool_leave(team);
  } else {
    add_piece(&whole, 0, tasks, 0);
  }
  return ~sum;
}
