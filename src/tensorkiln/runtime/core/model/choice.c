#include "choice.h"

#include <inttypes.h>
#include <string.h>

#include "../gpu/matching.h"
#include "../machine.h"

static const char *const KINDS[TK_PLATFORMS] = {"an NVIDIA GPU", "an AMD GPU", "the CPU", "the GPU simulator"};

/* An obstacle's test is also its wording. */
#define SAY(...) ((report ? tk_say(report, __VA_ARGS__) : (void)0), true)

static tk_platform platform_of(const tk_variant *variant) {
  tk_platform platform = tk_platform_named(variant->platform);
  return variant->is_for_gpus && platform == TK_CPU ? TK_PLATFORMS : platform;
}

static bool allows(const tk_choice *choice, tk_platform platform) {
  return choice->request.platform == TK_ANY || choice->request.platform == platform;
}

static bool is_among(const char *name, const char *const *names, int64_t count) {
  while (count && strcmp(names[count - 1], name)) count--;
  return count;
}

/* Says `opening` and those that are missing, if any is. */
static bool lacks(tk_names needed, const char *const *present, int count, const char *opening, tk_report *report) {
  bool found = false;
  for (int64_t i = 0; i < needed.count; i++)
    if (!is_among(needed.items[i], present, count)) found = SAY("%s%s", found ? ", " : opening, needed.items[i]);
  return found;
}

bool tk_is_too_new(const tk_variant *variant, tk_report *report) {
  static const char *const IMPORTS[] = {"allocate", "release", "workspace", "launch",        "copy", "fail",
                                        "poll",     "record",  "call_host", "launch_kernel", "read"};
  int count = (int)(sizeof IMPORTS / sizeof *IMPORTS) - (variant->is_for_gpus ? 0 : 2);
  if (variant->abi_version != TK_ABI_VERSION)
    return SAY("needs runtime ABI version %" PRId64 ", and this is version %d: %s", variant->abi_version,
               TK_ABI_VERSION, variant->abi_version > TK_ABI_VERSION ? "upgrade tensorkiln" : "compile it again");
  if (lacks(variant->imports, IMPORTS, count, "calls runtime functions that this version lacks (", report))
    return SAY("): upgrade tensorkiln");
  return platform_of(variant) == TK_PLATFORMS &&
         SAY("is for the platform %s, which this version lacks: upgrade tensorkiln", variant->platform);
}

static bool is_foreign(const tk_variant *variant) { return strcmp(variant->architecture, tk_architecture()); }

static bool cannot_load(const tk_variant *variant, tk_report *report) {
  const char *present[TK_MAX_FEATURES];
  if (is_foreign(variant))
    return SAY("is for %s%s, and this machine is %s", variant->is_for_gpus ? "hosts of " : "", variant->architecture,
               tk_architecture());
  return tk_is_too_new(variant, report) || lacks(variant->features, present, tk_features(present),
                                                 "needs CPU features that this machine lacks: ", report);
}

/* Takes the best of the platform's targets, for that GPU unless it is NULL. */
static bool take_best(tk_choice *choice, tk_platform platform, const tk_device *gpu) {
  int64_t best = -1;
  char reason[TK_REASON_BYTES];
  const tk_file *file = choice->file;
  for (const tk_variant *variant = file->variants; variant < file->variants + file->variant_count; variant++) {
    if (platform_of(variant) != platform || cannot_load(variant, NULL)) continue;
    for (int64_t i = 0; i < variant->targets.count; i++) {
      const char *target = variant->targets.items[i];
      int64_t merit = platform == TK_CPU ? variant->features.count : tk_gpu_merit(target);
      if (merit <= best || (gpu && tk_gpu_mismatch(target, gpu->gpu.architecture, reason))) continue;
      best = merit, choice->variant = variant, choice->target = target;
    }
  }
  return best >= 0;
}

static bool is_asked_for(const tk_choice *choice, int index) {
  return choice->request.index < 0 || choice->request.index == index;
}

static bool take_gpu(tk_choice *choice, tk_platform platform) {
  const tk_gpus *gpus = tk_find_gpus(platform);
  for (int i = 0; i < gpus->count; i++) {
    tk_device *gpu = &gpus->devices[i];
    if (!is_asked_for(choice, i) || !take_best(choice, platform, gpu) || (choice->opens && tk_open_gpu(gpu))) continue;
    if (platform != TK_SIMULATOR) sprintf(choice->label + strlen(choice->label), ":%d", i);
    choice->device = gpu;
    return true;
  }
  return false;
}

int tk_choose(const tk_file *file, const char *device, bool opens, tk_choice *choice) {
  *choice = (tk_choice){.file = file, .opens = opens};
  if (tk_read_request(device, &choice->request)) return TK_INVALID_ARGUMENT;
  for (tk_platform platform = 0; platform < TK_PLATFORMS; platform++) {
    strcpy(choice->label, tk_platform_name(platform));
    if (allows(choice, platform) && take_best(choice, platform, NULL) &&
        (platform == TK_CPU || take_gpu(choice, platform)))
      return TK_OK;
  }
  choice->variant = NULL, choice->target = NULL;
  return TK_OK;
}

/* ---- Reasons ---- */

static bool has_refused(const tk_choice *choice, const tk_device *gpu) {
  return choice->opens && !gpu->is_open && *gpu->refusal;
}

static bool is_usable(const tk_choice *choice, const tk_device *gpu) {
  return is_asked_for(choice, gpu->gpu.index) && !has_refused(choice, gpu);
}

static void name_gpu(const char *before, tk_platform platform, const tk_device *device, tk_report *report) {
  const tk_gpu *gpu = &device->gpu;
  tk_say(report, "%s%s:%d (%s, %s)", before, tk_platform_name(platform), gpu->index, gpu->name, gpu->architecture);
}

/* Says, after `opening`, what keeps out any of the GPUs that were asked for. */
static bool any_is_kept_out(const tk_choice *choice, tk_platform platform, const char *opening, tk_report *report) {
  const tk_gpus *gpus = tk_find_gpus(platform);
  if (!gpus->count) return SAY("%s%s", opening, gpus->problem);
  bool is_beyond = choice->request.index >= gpus->count, found = false;
  if (is_beyond) tk_say(report, "%sthere is only ", opening);
  for (const tk_device *gpu = gpus->devices; gpu < gpus->devices + gpus->count; gpu++) {
    if (is_beyond) name_gpu(gpu->gpu.index ? ", " : "", platform, gpu, report);
    if (!is_asked_for(choice, gpu->gpu.index) || !has_refused(choice, gpu)) continue;
    name_gpu(found ? "; " : opening, platform, gpu, report);
    found = SAY(" cannot be opened: %s", gpu->refusal);
  }
  return is_beyond || found;
}

static bool suits_no_gpu(const tk_choice *choice, tk_platform platform, const char *target, tk_report *report) {
  const tk_gpus *gpus = tk_find_gpus(platform);
  char reason[TK_REASON_BYTES], opening[TK_REASON_BYTES + 32];
  for (int i = gpus->count; i--;)
    if (is_usable(choice, &gpus->devices[i]) && !tk_gpu_mismatch(target, gpus->devices[i].gpu.architecture, reason))
      return false;
  sprintf(opening, "needs %s: ", KINDS[platform]);
  if (any_is_kept_out(choice, platform, opening, report)) return true;
  sprintf(opening, "%s, and this machine has ", reason);
  for (int i = 0; i < gpus->count; i++) {
    if (!is_usable(choice, &gpus->devices[i])) continue;
    name_gpu(opening, platform, &gpus->devices[i], report);
    strcpy(opening, ", ");
  }
  return true;
}

void tk_explain(const tk_choice *choice, const tk_variant *variant, const char *target, tk_report *report) {
  tk_platform platform = platform_of(variant);
  if (cannot_load(variant, report)) return;
  if (!allows(choice, platform))
    tk_say(report, "is for %s, and the device '%s' was asked for", KINDS[platform], choice->request.text);
  else if ((platform <= TK_HIP && suits_no_gpu(choice, platform, target, report)) || !choice->variant)
    return;
  else if (platform != platform_of(choice->variant))
    tk_say(report, "could run, but %s runs on %s", choice->target, choice->device ? choice->label : "the CPU");
  else if (choice->device)
    tk_say(report, "could run, but %s suits %s better", choice->target, choice->label);
  else
    tk_say(report, "could run, but %s makes more use of this CPU", choice->target);
}

bool tk_is_repeat(const tk_file *file, const tk_variant *variant, const char *target) {
  for (const tk_variant *other = file->variants; other < file->variants + file->variant_count; other++)
    if (variant->is_for_gpus && is_foreign(variant) && !is_foreign(other) &&
        is_among(target, other->targets.items, other->targets.count))
      return true;
  return false;
}

static bool has_code_for(const tk_file *file, tk_platform platform) {
  int64_t left = file->variant_count;
  while (left && platform_of(&file->variants[left - 1]) != platform) left--;
  return left;
}

void tk_advise(const tk_choice *choice, tk_report *report) {
  if (choice->request.platform == TK_SIMULATOR) tk_say(report, "\nCompile with --target gpu-sim.");
  for (tk_platform platform = TK_CUDA; platform <= TK_HIP; platform++) {
    bool is_named = choice->request.platform == platform, has_any = false;
    if (!is_named && !(allows(choice, platform) && has_code_for(choice->file, platform))) continue;
    const tk_gpus *gpus = tk_find_gpus(platform);
    for (const tk_device *gpu = gpus->devices; gpu < gpus->devices + gpus->count; gpu++) {
      if (!is_usable(choice, gpu)) continue;
      name_gpu("\nFor ", platform, gpu, report);
      has_any = SAY(", compile with --target %.*s.", (int)strcspn(gpu->gpu.architecture, ":"), gpu->gpu.architecture);
    }
    char opening[64];
    sprintf(opening, "\nThe device '%s' cannot be used: ", choice->request.text);
    if (is_named && !has_any && any_is_kept_out(choice, platform, opening, report)) tk_say(report, ".");
  }
}

int tk_refuse(const tk_choice *choice) {
  const tk_file *file = choice->file;
  tk_report report;
  tk_report_begin(&report);
  tk_say(&report, "no variant of this program can run here:");
  for (const tk_variant *variant = file->variants; variant < file->variants + file->variant_count; variant++)
    for (int64_t i = 0; i < variant->targets.count; i++) {
      if (tk_is_repeat(file, variant, variant->targets.items[i])) continue;
      tk_say(&report, "\n  %s ", variant->targets.items[i]);
      tk_explain(choice, variant, variant->targets.items[i], &report);
    }
  tk_advise(choice, &report);
  return tk_report_end(&report, TK_DEVICE_ERROR);
}
