#include "frame.h"

#include <inttypes.h>

#include "specs.h"

void tk_say_slot(tk_report *report, const tk_frame *frame, int64_t slot) {
  int64_t result = slot - frame->entry->first_result;
  const char *name = frame->entry->specs[slot].name;
  if (result < 0)
    tk_say(report, "argument %" PRId64, slot);
  else
    tk_say(report, frame->says_out && frame->slots[slot].is_given ? "out[%" PRId64 "]" : "result %" PRId64, result);
  if (*name) tk_say(report, " ("), tk_quote(report, name), tk_say(report, ")");
}

/* Fails with the slot's name between two texts, of which the second may show the number. */
static int blame(const tk_frame *frame, int status, const char *before, int64_t slot, const char *after,
                 int64_t number) {
  tk_report report;
  tk_report_begin(&report);
  tk_say(&report, "%s", before);
  tk_say_slot(&report, frame, slot);
  tk_say(&report, after, number);
  return tk_report_end(&report, status);
}

static int refuse_misfit(const tk_frame *frame, int64_t slot, const tk_spec *spec, const tk_array *array) {
  tk_report report;
  tk_report_begin(&report);
  tk_say_slot(&report, frame, slot);
  tk_say(&report, ": ");
  tk_say_misfit(&report, spec, array);
  return tk_report_end(&report, TK_INVALID_ARGUMENT);
}

int tk_frame_begin(tk_frame *frame, const tk_model *model, tk_session *session, const tk_entry *entry) {
  memset(frame, 0, offsetof(tk_frame, room));
  frame->model = model, frame->session = session, frame->entry = entry;
  size_t count = (size_t)entry->count, slots = count * sizeof(tk_slot);
  size_t bytes = slots + (2 * count + (size_t)(entry->most_sizes + entry->most_axes)) * 8;
  frame->slots = bytes <= sizeof frame->room ? memset(frame->room, 0, bytes) : calloc(1, bytes);
  if (!frame->slots) return tk_fail(TK_OUT_OF_MEMORY, "out of memory");
  frame->order = (tk_slot **)(frame->slots + count);
  frame->buffers = (void **)(frame->order + count);
  frame->sizes = frame->next_size = (int64_t *)(frame->buffers + count);
  return TK_OK;
}

void tk_frame_end(tk_frame *frame) {
  if ((char *)frame->slots != frame->room) free(frame->slots);
}

static void place(tk_slot *slot, const tk_array *array) {
  slot->data = array->data;
  slot->on_device = array->on_device;
  slot->begin = (uintptr_t)array->data;
  slot->end = slot->begin + (uintptr_t)slot->bytes;
}

int tk_frame_argument(tk_frame *frame, int64_t position, const tk_array *given) {
  const tk_spec *spec = &frame->entry->specs[position];
  tk_slot *slot = &frame->slots[position];
  tk_array spare;
  const tk_array *array = given->shape ? given : (spare = tk_filled_in(spec, *given), &spare);
  if (!tk_fits(spec, array)) return refuse_misfit(frame, position, spec, array);
  if ((slot->bytes = tk_count_bytes(spec->element_bytes, array->rank, array->shape)) < 0)
    return blame(frame, TK_INVALID_ARGUMENT, "", position, " is larger than any memory", 0);
  if (spec->rank == TK_OPEN) *frame->next_size++ = array->rank;
  for (int64_t axis = 0; frame->entry->most_sizes && axis < array->rank; axis++)
    if (tk_is_open(spec, axis)) *frame->next_size++ = array->shape[axis];
  place(slot, array);
  return TK_OK;
}

static int run_shapes(const tk_frame *frame) {
  tk_functions *functions = (tk_functions *)&frame->model->functions[frame->entry->number];
  if (atomic_load_explicit(&functions->needs_no_shapes, memory_order_relaxed)) return TK_OK;
  tk_call call;
  tk_call_prepare(&call, 1);
  if (tk_call_shapes(&call, functions->shapes, frame->sizes, frame->next_size))
    return tk_fail(call.status, "%s", call.message);
  if (!frame->entry->most_sizes) functions->needs_no_shapes = true;
  return TK_OK;
}

int tk_frame_shapes(tk_frame *frame) {
  const tk_entry *entry = frame->entry;
  const int64_t *open = frame->next_size;
  int64_t *axes = frame->sizes + entry->most_sizes;
  int status = run_shapes(frame);
  if (status) return status;
  for (int64_t i = entry->first_result; i < entry->first_result + entry->results; i++) {
    const tk_spec *spec = &entry->specs[i];
    tk_slot *slot = &frame->slots[i];
    bool is_open = entry->most_axes && tk_has_open_sizes(spec);
    slot->rank = spec->rank == TK_OPEN ? *open++ : spec->rank;
    slot->shape = is_open ? axes : spec->shape;
    for (int64_t axis = 0; is_open && axis < slot->rank; axis++, axes++)
      if ((*axes = tk_is_open(spec, axis) ? *open++ : spec->shape[axis]) < 0)
        return blame(frame, TK_INVALID_ARGUMENT, "with arguments of these sizes, ", i, " has the size %" PRId64, *axes);
    if ((slot->bytes = tk_count_bytes(spec->element_bytes, slot->rank, slot->shape)) < 0)
      return blame(frame, TK_OUT_OF_MEMORY, "out of memory: the size of ", i, " is beyond 64 bits", 0);
  }
  return TK_OK;
}

int tk_frame_result(tk_frame *frame, int64_t position, const tk_array *given) {
  position += frame->entry->first_result;
  tk_slot *slot = &frame->slots[position];
  tk_spec wanted = frame->entry->specs[position];
  tk_array array = tk_filled_in(&wanted, *given);
  wanted.rank = slot->rank, wanted.shape = slot->shape;
  slot->is_given = true;
  if (!tk_fits(&wanted, &array)) return refuse_misfit(frame, position, &wanted, &array);
  place(slot, &array);
  return TK_OK;
}

/* ---- Sharing memory ---- */

static int by_beginning(const void *first, const void *second) {
  uintptr_t a = (*(tk_slot *const *)first)->begin, b = (*(tk_slot *const *)second)->begin;
  return (a > b) - (a < b);
}

static bool is_own_span(const tk_slot *slot) {
  return slot->begin == (uintptr_t)slot->data && slot->end - slot->begin == (uintptr_t)slot->bytes;
}

/* Marks those of `order` that share memory with another, and gives one such pair. */
static bool mark_overlaps(tk_slot **order, size_t count, tk_slot *pair[2]) {
  if (count == 2 && order[0]->begin > order[1]->begin) pair[0] = order[0], order[0] = order[1], order[1] = pair[0];
  if (count > 2) qsort(order, count, sizeof *order, by_beginning);
  tk_slot *furthest = pair[0] = NULL;
  for (size_t i = 0; i < count; i++) {
    tk_slot *slot = order[i];
    if (furthest && slot->begin < furthest->end) (pair[0] = furthest)->overlaps = (pair[1] = slot)->overlaps = true;
    if (!furthest || slot->end > furthest->end) furthest = slot;
  }
  return pair[0];
}

static int refuse_pair(const tk_frame *frame, tk_slot *pair[2]) {
  tk_report report;
  tk_report_begin(&report);
  tk_say_slot(&report, frame, pair[pair[0] > pair[1]] - frame->slots);
  tk_say(&report, " and ");
  tk_say_slot(&report, frame, pair[pair[0] < pair[1]] - frame->slots);
  tk_say(&report, " share memory, so one result would be lost");
  return tk_report_end(&report, TK_INVALID_ARGUMENT);
}

/* Whether the code can use the array where it lies. */
static inline bool is_in_reach(const tk_frame *frame, int64_t position) {
  const tk_slot *slot = &frame->slots[position];
  const tk_choice *choice = &frame->model->choice;
  int64_t alignment = choice->device ? choice->variant->alignment : frame->entry->specs[position].alignment;
  return (slot->on_device || !choice->device) && !((uintptr_t)slot->data & (uintptr_t)(alignment - 1));
}

/* A result that was given takes the argument that it is; any other, a donated one that is safe. */
static void find_twin(tk_frame *frame, int64_t position) {
  const tk_entry *entry = frame->entry;
  tk_slot *result = &frame->slots[position];
  tk_numbers allowed = frame->model->choice.variant->overwritable[entry->number][position - entry->first_result];
  for (int64_t i = 0; i < allowed.count; i++) {
    tk_slot *argument = &frame->slots[allowed.items[i]];
    if (argument->is_claimed || argument->bytes != result->bytes || !is_own_span(argument)) continue;
    if (result->is_given ? argument->data != result->data
                         : !argument->is_donated || argument->overlaps || !is_in_reach(frame, allowed.items[i]) ||
                               (uintptr_t)argument->data & (uintptr_t)(entry->specs[position].element_bytes - 1))
      continue;
    argument->is_claimed = true;
    result->twin = allowed.items[i] + 1;
    result->data = argument->data, result->on_device = argument->on_device;
    return;
  }
}

int tk_frame_settle(tk_frame *frame) {
  int64_t first = frame->entry->first_result, end = first + frame->entry->results;
  tk_slot *slots = frame->slots, *pair[2];
  size_t count = 0;
  for (int64_t i = first; i < end; i++)
    if (slots[i].is_given && slots[i].bytes && is_own_span(&slots[i])) frame->order[count++] = &slots[i];
  if (mark_overlaps(frame->order, count, pair)) return refuse_pair(frame, pair);
  count = 0;
  for (int64_t i = 0; i < end; i++) {
    if (slots[i].is_given) find_twin(frame, i);
    if (slots[i].begin != slots[i].end && !slots[i].twin) frame->order[count++] = &slots[i];
  }
  mark_overlaps(frame->order, count, pair);
  for (int64_t i = first; i < end; i++) {
    if (!slots[i].is_given) find_twin(frame, i);
    if (slots[i].twin) slots[i].overlaps = slots[slots[i].twin - 1].overlaps;
    if (!is_own_span(&slots[i])) slots[i].overlaps = false; /* The client copies it there afterwards. */
  }
  return TK_OK;
}

/* ---- Running ---- */

static bool lists_state(const tk_entry *entry, tk_numbers slots, int64_t state) {
  for (int64_t i = 0; i < slots.count; i++)
    if (slots.items[i] >= entry->arguments && entry->reads.items[slots.items[i] - entry->arguments] == state)
      return true;
  return false;
}

/* State that cannot be written where it is being read goes to spare memory first, like any result. */
static void place_state(tk_frame *frame) {
  const tk_entry *entry = frame->entry;
  const tk_numbers *overwritable = frame->model->choice.variant->overwritable[entry->number] + entry->results;
  for (int64_t i = -entry->reads.count; i < entry->writes.count; i++) {
    int64_t state = i < 0 ? entry->reads.items[entry->reads.count + i] : entry->writes.items[i];
    frame->slots[entry->first_result + i + (i < 0 ? 0 : entry->results)] =
        (tk_slot){.data = frame->session->state[state].data,
                  .bytes = frame->model->file->state[state].bytes,
                  .on_device = true,
                  .overlaps = i >= 0 && !lists_state(entry, overwritable[i], state)};
  }
}

static int compute(tk_frame *frame) {
  const tk_model *model = frame->model;
  tk_main_function run = model->functions[frame->entry->number].main;
  if (model->choice.device)
    return tk_device_call(&model->on_gpu, run, frame->buffers, frame->sizes, frame->interrupted, frame->host);
  tk_call call;
  tk_call_prepare(&call, model->threads);
  call.interrupted = frame->interrupted;
  call.host = frame->host;
  call.outside = model->outside, call.callbacks = frame->callbacks;
  for (const int64_t *size = frame->sizes; size < frame->next_size; size++)
    call.scale = call.scale * 67 + (uint64_t)__builtin_clzll((uint64_t)*size | 1);
  if (frame->profile) tk_profile_begin(frame->profile, &call.context);
  if (!tk_call_main(&call, run, model->file->ftz, frame->buffers, frame->sizes, model->constants)) return TK_OK;
  return tk_fail(call.status, "%s", call.message);
}

/* Whether the code can be given the slot's own memory. */
static inline bool is_ready(const tk_frame *frame, int64_t position) {
  const tk_slot *slot = &frame->slots[position];
  return !slot->keeps_spare && is_in_reach(frame, position) &&
         (position < frame->entry->first_result || !slot->overlaps);
}

static int run_with_spares(tk_frame *frame) {
  int64_t first = frame->entry->first_result, count = frame->entry->count;
  tk_visit visit = tk_model_enter(frame->model);
  bool uploads = false, downloads = false;
  for (int64_t i = 0; i < count; i++) {
    tk_slot *slot = &frame->slots[i];
    frame->buffers[i] = slot->data;
    if (is_ready(frame, i)) continue;
    tk_room_take(&visit, frame->model, slot->bytes, &slot->spare);
    frame->buffers[i] = slot->spare.data;
    *(i < first ? &uploads : &downloads) |= !slot->on_device && !slot->keeps_spare;
    tk_direction direction = slot->on_device ? TK_WITHIN_DEVICE : TK_TO_DEVICE;
    if (i < first) tk_model_copy(&visit, direction, slot->spare.data, slot->data, slot->bytes);
  }
  if (uploads && !downloads) tk_model_wait(&visit); /* Now, rather than for the whole call. */
  TK_STEP(visit, compute(frame));
  for (tk_slot *slot = frame->slots + first; slot < frame->slots + count; slot++)
    if (slot->spare.data && !slot->keeps_spare)
      tk_model_copy(&visit, slot->on_device ? TK_WITHIN_DEVICE : TK_TO_HOST, slot->data, slot->spare.data, slot->bytes);
  if (downloads || visit.status) tk_model_wait(&visit);
  int status = tk_device_leave(&visit);
  for (tk_slot *slot = frame->slots; slot < frame->slots + count; slot++)
    if (status || !slot->keeps_spare) tk_room_give(&slot->spare);
  return status;
}

/* Most calls on a CPU need nothing moved. */
static inline int run(tk_frame *frame) {
  int64_t ready = 0, count = frame->entry->count;
  if (frame->model->choice.device) return run_with_spares(frame);
  for (; ready < count && is_ready(frame, ready); ready++) frame->buffers[ready] = frame->slots[ready].data;
  return ready < count ? run_with_spares(frame) : compute(frame);
}

int tk_frame_run(tk_frame *frame) {
  if (!frame->model->has_weights) return tk_model_lacks_weights(frame->model->file), TK_INVALID_ARGUMENT;
  if (!frame->entry->reads.count && !frame->entry->writes.count) return run(frame);
  if (!frame->session)
    return tk_fail(TK_INVALID_ARGUMENT, "'%.200s' uses the program's state, so it must be called in a session",
                   frame->entry->name);
  int status = tk_session_lock(frame->session, frame->entry->writes.count, frame->interrupted, frame->host);
  if (status) return status;
  place_state(frame);
  status = run(frame);
  tk_session_unlock(frame->session);
  return status;
}
