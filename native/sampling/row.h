/* A row of float32 logits, in blocks. A column is the tokens that share a block and a lane. */
#pragma once

#include "logits.h"

enum { DEPTH = BLOCK / LANES };

/* Whole blocks are read where they lie. `tail` is the last block, filled up with -inf. */
typedef struct {
  const float *logits, *tail;
  int32_t whole, blocks;
} row;

INLINE const float *block_of(const row *r, int32_t block) {
  return block < r->whole ? r->logits + block * BLOCK : r->tail;
}

/* `tail` has room for a block. */
INLINE row row_of(const float *logits, int32_t length, float *tail) {
  row r = {logits, tail, length / BLOCK, whole_blocks(length) / BLOCK};
  for (int32_t at = 0; at < BLOCK; at += LANES)
    store(tail + at, words_at(logits, length, r.whole * BLOCK + at, FLOAT32).high);
  return r;
}

/* A token in each lane. */
typedef struct {
  floats logit;
  ints token;
} picks;

INLINE ints ranks_before(picks a, picks b) {
  return (a.logit > b.logit) | ((a.logit == b.logit) & (a.token < b.token));
}

INLINE picks pick_tokens(ints mask, picks yes, picks no) {
  VECTOR_BARRIER(mask);
  return (picks){(floats)pick(mask, (ints)yes.logit, (ints)no.logit),
                 pick(mask, yes.token, no.token)};
}

INLINE picks in_every_lane(picks from, int lane) {
  return (picks){(floats)splat(((ints)from.logit)[lane]), splat(from.token[lane])};
}

/* The best token, in every lane. */
static picks best_of(const row *r, int32_t *invalid) {
  enum { CHAINS = 4 };
  const floats lowest = (floats)minus_infinity(FLOAT32).high;
  picks chains[CHAINS];
  for (int i = 0; i < CHAINS; i++) chains[i] = (picks){lowest, splat(0)};
  ints not_a_number = {0}, at = {0};
  for (int32_t block = 0; block < r->blocks; block++) {
    const float *from = block_of(r, block);
    for (int32_t step = 0; step < BLOCK; step += CHAINS * LANES, at += CHAINS * LANES) {
      floats x[CHAINS];
#pragma GCC unroll 4
      for (int i = 0; i < CHAINS; i++) {
        x[i] = (floats)load(from + step + i * LANES);
        chains[i].token = larger(chains[i].token, at & (x[i] > chains[i].logit));
        chains[i].logit = larger_float(x[i], chains[i].logit);
      }
      not_a_number |= either_nan(x[0], x[1]) | either_nan(x[2], x[3]);
    }
  }
  picks lanes = {lowest, splat(0)}, best = lanes;
  for (int i = 0; i < CHAINS; i++) {
    chains[i].token += lane_numbers() + i * LANES;
    lanes = pick_tokens(ranks_before(chains[i], lanes), chains[i], lanes);
  }
  for (int lane = 0; lane < LANES; lane++) {
    picks next = in_every_lane(lanes, lane);
    best = pick_tokens(ranks_before(next, best), next, best);
  }
  *invalid = lane_sum(not_a_number | (((ints)best.logit & MAGNITUDE) == INFINITE32));
  return best;
}

/* Copy out one column for each lane, a block's worth in all, by reading every block under a mask. */
static void copy_columns(const row *r, ints block, ints lane, int32_t *column) {
  memset(column, 0, BLOCK * sizeof *column);
  for (int32_t first = (r->blocks - 1) & -4; first >= 0; first -= 4) {
    const float *from[4];
    ints chosen[4];
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) {
      from[i] = block_of(r, first + i);
      chosen[i] = block == ct_barrier(first + i);
      VECTOR_BARRIER(chosen[i]);
    }
    for (int32_t at = 0; at < BLOCK; at += LANES) {
      ints found = load(column + at);
#pragma GCC unroll 4
      for (int i = 0; i < 4; i++) found |= from_lanes(load(from[i] + at), lane) & chosen[i];
      store(column + at, found);
    }
  }
}
