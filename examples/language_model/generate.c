/* Streams an answer from the file that build.py wrote, with the library of `tensorkiln export --runtime`. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tensorkiln_runtime.h"

#define LONGEST_LINE 1024

static void require(bool holds, const char *complaint) {
  if (holds) return;
  fprintf(stderr, "%s\n", complaint);
  exit(1);
}

static void check(tk_outcome outcome) { require(outcome == TK_DONE, tk_error()); }

static void *allocate(size_t count, size_t size) {
  void *memory = calloc(count, size);
  require(memory, "out of memory");
  return memory;
}

static int64_t number_below(int64_t limit, const char *text, const char *complaint) {
  char *end;
  int64_t number = strtoll(text, &end, 10);
  require(end != text && !*end && number >= 0 && number < limit, complaint);
  return number;
}

/* Each token's bytes in hexadecimal. A special token has none. */
static char **read_vocabulary(const char *path, int64_t size) {
  FILE *file = fopen(path, "r");
  require(file, "cannot open the vocabulary");
  char **spellings = allocate(size, sizeof *spellings), line[LONGEST_LINE];
  for (int64_t token = 0; token < size; token++) {
    require(fgets(line, sizeof line, file) && strchr(line, '\n'), "the vocabulary is not this model's");
    spellings[token] = memcpy(allocate(strlen(line), 1), line, strlen(line) - 1);
  }
  fclose(file);
  return spellings;
}

static void print(const char *spelling) {
  unsigned byte;
  for (int used; sscanf(spelling, "%2x%n", &byte, &used) == 1; spelling += used) putchar((int)byte);
  fflush(stdout);
}

static int64_t capacity_of(const tk_model *model) {
  const tk_spec *spec;
  for (int64_t i = 0; (spec = tk_state_at(model, i)); i++)
    if (!strcmp(spec->name, "cache.0.keys")) break;
  require(spec, "the model has no cache");
  return spec->shape[2];
}

int main(int count, char **arguments) {
  require(count > 4, "usage: generate MODEL.kiln MODEL.vocabulary LONGEST_ANSWER TOKEN...");
  tk_model *model;
  tk_session *session;
  check(tk_open(&model, arguments[1], "auto", 0));
  check(tk_session_open(model, &session));
  const tk_entry *prefill = tk_find_entry(model, "prefill"), *decode = tk_find_entry(model, "decode");
  require(prefill && decode, tk_error());

  int64_t size = tk_result_at(decode, 0)->shape[0], capacity = capacity_of(model), length = count - 4;
  int64_t longest = number_below(INT64_MAX, arguments[3], "the answer's length must be a number");
  char **spellings = read_vocabulary(arguments[2], size);
  float *logits = allocate(size, sizeof *logits);
  int64_t *tokens = allocate(length, sizeof *tokens);
  for (int64_t i = 0; i < length; i++)
    tokens[i] = number_below(size, arguments[4 + i], "a token is not in the vocabulary");

  for (int64_t step = 0, position = 0; step < longest; step++) {
    position += length;
    require(position <= capacity, "\nthe cache is full: build the model with a larger --capacity");
    tk_array argument = {tokens, "int64", 1, &length, false}, result = {logits, "float32", 1, &size, false};
    check(tk_run(model, session, step ? decode : prefill, &argument, &result));
    int64_t best = 0;
    for (int64_t token = 1; token < size; token++)
      if (logits[token] > logits[best]) best = token;
    if (!*spellings[best]) break; /* The end of the turn. */
    print(spellings[best]);
    tokens[0] = best, length = 1;
  }
  putchar('\n');

  for (int64_t token = 0; token < size; token++) free(spellings[token]);
  free(spellings), free(logits), free(tokens);
  tk_session_close(session);
  tk_close(model);
  return 0;
}
