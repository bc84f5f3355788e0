#include "profile.h"

#include "system.h"

enum { OVERHEAD_ROUNDS = 16, OVERHEAD_CALLS = 256 };

/* A row is charged all the time since the one before, so each launch reads the clock only once. */
static void record(tk_context *context, int64_t row) {
  tk_profile *profile = (tk_profile *)context->api;
  if (row < 0 || row >= profile->rows) return;
  int64_t begin = profile->previous, end = profile->previous = tk_nanoseconds() - profile->start;
  tk_total *total = &profile->totals[row];
  total->nanoseconds += end - begin;
  if (total->calls++ < profile->events_per_row)
    profile->events[profile->event_count++] = (tk_event){row, begin, end};
}

static void timed_copy(tk_context *context, void *to, const void *from, int64_t bytes) {
  tk_profile *profile = (tk_profile *)context->api;
  if (to == from || bytes <= 0) return;
  profile->plain->copy(context, to, from, bytes);
  profile->totals[profile->rows - 1].copied_bytes += bytes;
  record(context, profile->rows - 1);
}

void tk_profile_begin(tk_profile *profile, tk_context *context) {
  profile->plain = context->api;
  profile->api = *context->api;
  profile->api.copy = timed_copy;
  profile->api.record = record;
  context->api = &profile->api;
  profile->previous = 0;
  profile->start = tk_nanoseconds();
}

double tk_profile_overhead(void) {
  int64_t least = INT64_MAX;
  for (int round = 0; round < OVERHEAD_ROUNDS; round++) {
    tk_total total = {0};
    tk_profile profile = {.totals = &total, .rows = 1};
    tk_context context = {.api = &(tk_api){0}};
    tk_profile_begin(&profile, &context);
    for (int call = 0; call < OVERHEAD_CALLS; call++) context.api->record(&context, 0);
    if (total.nanoseconds < least) least = total.nanoseconds;
  }
  return (double)least / OVERHEAD_CALLS;
}
