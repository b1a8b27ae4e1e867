/* A program that links libllama, as llama-server does, and runs one chain on one row.
 *
 *   chain DRAWS STEP[=VALUE[,MIN_KEEP]]... < float32 logits
 *
 * It prints the seed, each candidate's id and chance after the first draw, and the ids drawn. Under
 * Memcheck the logits are marked undefined while the chain runs.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "llama_abi.h"

#if __has_include(<valgrind/memcheck.h>)
#include <valgrind/memcheck.h>
#else
#define VALGRIND_MAKE_MEM_UNDEFINED(at, bytes)
#define VALGRIND_MAKE_MEM_DEFINED(at, bytes)
#endif

typedef struct {
  bool no_perf;
} chain_settings;
sampler *llama_sampler_chain_init(chain_settings);
sampler *llama_sampler_init_mirostat_v2(uint32_t seed, float tau, float eta);

static sampler *step_named(const char *text) {
  char name[16];
  float value = 0;
  size_t keep = 0;
  sscanf(text, "%15[^=]=%f,%zu", name, &value, &keep);
  if (!strcmp(name, "top_k")) return llama_sampler_init_top_k(value);
  if (!strcmp(name, "top_p")) return llama_sampler_init_top_p(value, keep);
  if (!strcmp(name, "min_p")) return llama_sampler_init_min_p(value, keep);
  if (!strcmp(name, "temp")) return llama_sampler_init_temp_ext(value, keep, 1);
  if (!strcmp(name, "typical")) return llama_sampler_init_typical(value, keep);
  if (!strcmp(name, "mirostat")) return llama_sampler_init_mirostat_v2(1, value, 0.1);
  if (!strcmp(name, "greedy")) return llama_sampler_init_greedy();
  return llama_sampler_init_dist(value < 0 ? ANY_SEED : value);
}

int main(int count, char **arguments) {
  static float logits[4096];
  static candidate data[4096];
  size_t size = fread(logits, 4, 4096, stdin);
  sampler *first = llama_sampler_chain_init((chain_settings){true});
  for (int i = 2; i < count; i++) llama_sampler_chain_add(first, step_named(arguments[i]));
  sampler *chain = llama_sampler_clone(first);
  if (llama_sampler_chain_n(chain) != llama_sampler_chain_n(first)) return 1;
  llama_sampler_free(first);
  printf("%u\n", llama_sampler_get_seed(chain));
  for (int draw = 0; draw < atoi(arguments[1]); draw++) {
    VALGRIND_MAKE_MEM_UNDEFINED(logits, sizeof logits);
    for (size_t i = 0; i < size; i++) data[i] = (candidate){i, logits[i], 0};
    candidate_array array = {data, size, -1, false};
    llama_sampler_apply(chain, &array);
    VALGRIND_MAKE_MEM_DEFINED(data, sizeof data);
    VALGRIND_MAKE_MEM_DEFINED(&array, sizeof array);
    for (size_t i = 0; draw == 0 && i < array.size; i++) printf("%d %g ", array.data[i].id, array.data[i].p);
    printf(draw ? " %d" : "\n%d", array.data[array.selected].id);
  }
  return 0;
}
