/* The part of llama.cpp's C interface that the library relies on. startup.c tests that it holds. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define ANY_SEED UINT32_MAX

typedef struct {
  int32_t id;
  float logit, p;
} candidate;

typedef struct {
  candidate *data;
  size_t size;
  int64_t selected;
  bool sorted;
} candidate_array;

typedef struct sampler sampler;

typedef struct {
  const char *(*name)(const sampler *);
  void (*accept)(sampler *, int32_t token);
  void (*apply)(sampler *, candidate_array *);
  void (*reset)(sampler *);
  sampler *(*clone)(const sampler *);
  void (*free)(sampler *);
  /* Later builds add optional methods. With none given, a step never runs on the GPU. */
  void *optional[26];
} sampler_methods;

struct sampler {
  const sampler_methods *methods;
  void *state;
};

#pragma GCC visibility push(default)
sampler *llama_sampler_init(const sampler_methods *, void *state);
sampler *llama_sampler_init_top_k(int32_t k);
sampler *llama_sampler_init_top_p(float p, size_t min_keep);
sampler *llama_sampler_init_min_p(float p, size_t min_keep);
sampler *llama_sampler_init_temp(float t);
sampler *llama_sampler_init_temp_ext(float t, float range, float exponent);
sampler *llama_sampler_init_dist(uint32_t seed);
sampler *llama_sampler_init_greedy(void);
sampler *llama_sampler_init_typical(float p, size_t min_keep);
sampler *llama_sampler_init_xtc(float chance, float threshold, size_t min_keep, uint32_t seed);
sampler *llama_sampler_init_top_n_sigma(float n);
uint32_t llama_sampler_get_seed(const sampler *);
void llama_sampler_chain_add(sampler *chain, sampler *);
#pragma GCC visibility pop

const char *llama_sampler_name(const sampler *);
void llama_sampler_accept(sampler *, int32_t token);
void llama_sampler_apply(sampler *, candidate_array *);
void llama_sampler_reset(sampler *);
sampler *llama_sampler_clone(const sampler *);
void llama_sampler_copy(const sampler *from, sampler *to);
void llama_sampler_free(sampler *);
int llama_sampler_chain_n(const sampler *chain);
sampler *llama_sampler_chain_get(const sampler *chain, int32_t at);
