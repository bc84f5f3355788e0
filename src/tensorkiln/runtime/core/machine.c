#include "machine.h"

#include <string.h>

#if defined(__x86_64__)
#include <cpuid.h>

const char *tk_architecture(void) { return "x86_64"; }

enum word { BASIC_ECX, STRUCTURED_EBX, STRUCTURED_ECX, FURTHER_EAX, EXTENDED_ECX, WORDS };
enum { YMM = 0x06, ZMM = 0xe6 }; /* The bits of XCR0 which say that these registers are saved. */

static const struct {
  const char *name;
  enum word word;
  unsigned bit, registers;
} FEATURES[] = {
    {"sse3", BASIC_ECX, 0, 0},
    {"pclmul", BASIC_ECX, 1, 0},
    {"ssse3", BASIC_ECX, 9, 0},
    {"fma", BASIC_ECX, 12, YMM},
    {"cx16", BASIC_ECX, 13, 0},
    {"sse4.1", BASIC_ECX, 19, 0},
    {"sse4.2", BASIC_ECX, 20, 0},
    {"movbe", BASIC_ECX, 22, 0},
    {"popcnt", BASIC_ECX, 23, 0},
    {"avx", BASIC_ECX, 28, YMM},
    {"f16c", BASIC_ECX, 29, YMM},
    {"bmi", STRUCTURED_EBX, 3, 0},
    {"avx2", STRUCTURED_EBX, 5, YMM},
    {"bmi2", STRUCTURED_EBX, 8, 0},
    {"avx512f", STRUCTURED_EBX, 16, ZMM},
    {"avx512dq", STRUCTURED_EBX, 17, ZMM},
    {"avx512cd", STRUCTURED_EBX, 28, ZMM},
    {"avx512bw", STRUCTURED_EBX, 30, ZMM},
    {"avx512vl", STRUCTURED_EBX, 31, ZMM},
    {"avx512vnni", STRUCTURED_ECX, 11, ZMM},
    {"avxvnni", FURTHER_EAX, 4, YMM},
    {"avx512bf16", FURTHER_EAX, 5, ZMM},
    {"sahf", EXTENDED_ECX, 0, 0},
    {"lzcnt", EXTENDED_ECX, 5, 0},
};

enum { FEATURE_COUNT = sizeof FEATURES / sizeof *FEATURES };

/* A bit for each feature, and one more. */
static uint64_t ask_the_cpu(void) {
  unsigned words[WORDS] = {0}, a, b, c, d, saved = 0;
  if (__get_cpuid(1, &a, &b, &c, &d)) words[BASIC_ECX] = c;
  if (__get_cpuid_count(7, 0, &a, &b, &c, &d)) {
    words[STRUCTURED_EBX] = b, words[STRUCTURED_ECX] = c;
    if (a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d)) words[FURTHER_EAX] = a;
  }
  if (__get_cpuid(0x80000001, &a, &b, &c, &d)) words[EXTENDED_ECX] = c;
  bool has_xgetbv = words[BASIC_ECX] >> 27 & 1;
  if (has_xgetbv) __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  uint64_t found = UINT64_C(1) << FEATURE_COUNT;
  for (int i = 0; i < FEATURE_COUNT; i++)
    if (words[FEATURES[i].word] >> FEATURES[i].bit & 1 && !(FEATURES[i].registers & ~saved))
      found |= UINT64_C(1) << i;
  return found;
}

int tk_features(const char *names[TK_MAX_FEATURES]) {
  static _Atomic uint64_t known; /* Each question traps in a virtual machine. */
  uint64_t found = known ? known : (known = ask_the_cpu());
  int count = 0;
  for (int i = 0; i < FEATURE_COUNT; i++)
    if (found >> i & 1) names[count++] = FEATURES[i].name;
  return count;
}

#elif defined(__aarch64__)
#include <sys/auxv.h>

const char *tk_architecture(void) { return "aarch64"; }

int tk_features(const char *names[TK_MAX_FEATURES]) {
  unsigned long capabilities = getauxval(AT_HWCAP);
  int count = 0;
  if (capabilities & HWCAP_ASIMD) names[count++] = "neon";
  if (capabilities & HWCAP_CRC32) names[count++] = "crc";
  if (capabilities >> 20 & 1) names[count++] = "dotprod"; /* Older headers have no names for these bits. */
  if (getauxval(AT_HWCAP2) >> 14 & 1) names[count++] = "bf16";
  return count;
}

#else
#error "tensorkiln runs on x86-64 and AArch64"
#endif

bool tk_has_feature(const char *name) {
  const char *names[TK_MAX_FEATURES];
  for (int i = tk_features(names); i--;)
    if (!strcmp(names[i], name)) return true;
  return false;
}
