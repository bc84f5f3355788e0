/* How the pool deals out a launch. The model of many cores in `benchmarks/` follows the same rules. */
#ifndef TENSORKILN_SHARES_H
#define TENSORKILN_SHARES_H

#include <stdbool.h>
#include <stdint.h>

/* With much less work than this for each thread, doubling the threads costs more than it saves. */
#define TK_LEAST_SHARE_NS 1000

/* A power of two, so that kernels of about one size divide their data alike. */
static inline int64_t tk_threads_worth(int64_t nanoseconds) {
  return INT64_C(1) << (63 - __builtin_clzll((uint64_t)nanoseconds / TK_LEAST_SHARE_NS + 1));
}

/* Whether shares are so short that evening them out would cost more than it saves. */
static inline bool tk_is_brief(int64_t threads_worth, int64_t threads) { return threads_worth <= 4 * threads; }

/* How much of a share to take next: few calls at first, and small pieces to even out the end. */
static inline int64_t tk_chunk(int64_t whole, int64_t left) {
  return 2 * left < whole ? (left + 1) / 2 : (whole + 3) / 4;
}

#endif
