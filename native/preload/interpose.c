/* The functions that stand in front of libllama's. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "preload.h"

static sampler *replacement(bool is_on, step_kind kind, double value, size_t min_keep) {
  activate();
  return new_step((step){.kind = is_on ? kind : OFF, .value = value, .min_keep = min_keep});
}

static sampler *switched_off(void) { return replacement(false, OFF, 0, 0); }

sampler *llama_sampler_init_top_k(int32_t k) { return replacement(k > 0, TOP_K, k, 0); }

sampler *llama_sampler_init_top_p(float p, size_t min_keep) {
  return replacement(p < 1, TOP_P, p > 0 ? p : 0, min_keep);
}

sampler *llama_sampler_init_min_p(float p, size_t min_keep) {
  return replacement(p > 0, MIN_P, p < 1 ? p : 1, min_keep);
}

sampler *llama_sampler_init_temp(float t) { return replacement(t != 1, TEMPERATURE, t, 0); }

sampler *llama_sampler_init_temp_ext(float t, float range, float exponent) {
  if (range > 0) return ORIGINAL(llama_sampler_init_temp_ext)(t, range, exponent);
  return replacement(t != 1, TEMPERATURE, t, 0);
}

sampler *llama_sampler_init_greedy(void) { return replacement(true, GREEDY, 0, 0); }

/* Whether the program has made a draw of llama.cpp's own. To clone one, libllama asks for another
 * and writes to its state, so it must then not be given ours. */
static atomic_bool is_bypassed;

sampler *llama_sampler_init_dist(uint32_t seed) {
  if (is_bypassed) return ORIGINAL(llama_sampler_init_dist)(seed);
  activate();
  return new_step((step){.kind = DIST, .seed = seed});
}

/* The default chain holds these three, switched off. Only the arguments tell. */

sampler *llama_sampler_init_typical(float p, size_t min_keep) {
  return p < 1 ? ORIGINAL(llama_sampler_init_typical)(p, min_keep) : switched_off();
}

sampler *llama_sampler_init_xtc(float chance, float threshold, size_t min_keep, uint32_t seed) {
  if (chance <= 0 || threshold > 0.5f) return switched_off();
  return ORIGINAL(llama_sampler_init_xtc)(chance, threshold, min_keep, seed);
}

sampler *llama_sampler_init_top_n_sigma(float n) {
  return n > 0 ? ORIGINAL(llama_sampler_init_top_n_sigma)(n) : switched_off();
}

static const char *name_of(const sampler *s) {
  return s && s->methods && s->methods->name ? s->methods->name(s) : "unnamed";
}

/* These adjust logits, but neither rank the candidates nor remove any from the array. */
static bool only_adjusts(const char *name) {
  static const char *const known[] = {"chain", "logit-bias", "penalties",       "dry",
                                      "grammar", "llguidance", "reasoning-budget"};
  for (size_t i = 0; i < sizeof known / sizeof *known; i++)
    if (!strcmp(name, known[i])) return true;
  return name[0] == '?'; /* llama.cpp's mark on a step that is switched off */
}

/* Once for each name, so that clients cannot fill the log. */
static void warn_of(const char *name) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static char named[1024];
  char quoted[64];
  snprintf(quoted, sizeof quoted, "\"%.60s\"", name);
  pthread_mutex_lock(&lock);
  if (!strstr(named, quoted)) {
    if (strlen(named) + sizeof quoted < sizeof named) strcat(named, quoted);
    say("WARNING: the sampler step %s has no constant-time version. Requests that use it run "
        "llama.cpp's own code, and leak the size of the nucleus.", quoted);
  }
  pthread_mutex_unlock(&lock);
}

void llama_sampler_chain_add(sampler *chain, sampler *next) {
  if (!step_of(next) && !only_adjusts(name_of(next))) {
    warn_of(name_of(next));
    /* A chain that is being cloned has that step already. */
    int length = ORIGINAL(llama_sampler_chain_n)(chain);
    const step *last = length ? step_of(ORIGINAL(llama_sampler_chain_get)(chain, length - 1)) : NULL;
    if (length && !(last && last->kind == SHRINK))
      ORIGINAL(llama_sampler_chain_add)(chain, replacement(true, SHRINK, 0, 0));
  }
  ORIGINAL(llama_sampler_chain_add)(chain, next);
}

uint32_t llama_sampler_get_seed(const sampler *s) {
  const step *ours = step_of(s);
  if (ours) return ours->kind == DIST ? ours->seed_in_use : ANY_SEED;
  if (strcmp(name_of(s), "chain")) return ORIGINAL(llama_sampler_get_seed)(s);
  uint32_t seed = ANY_SEED;
  for (int at = ORIGINAL(llama_sampler_chain_n)(s) - 1; at >= 0 && seed == ANY_SEED; at--)
    seed = llama_sampler_get_seed(ORIGINAL(llama_sampler_chain_get)(s, at));
  return seed;
}

/* libllama makes every sampler through this, so it shows a draw that did not come from us. */
sampler *llama_sampler_init(const sampler_methods *methods, void *state) {
  sampler *made = ORIGINAL(llama_sampler_init)(methods, state);
  if (!strcmp(name_of(made), "dist") && !atomic_exchange(&is_bypassed, true))
    say("WARNING: the constant-time sampler is NOT active. This program looks llama.cpp's functions "
        "up in libllama itself, as ctypes does, so they cannot be replaced. Use llama-server.");
  return made;
}
