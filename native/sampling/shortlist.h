/* The k best tokens of a row, in order. They lie in the k columns whose best tokens are best, so
 * only those columns are searched. */
#pragma once

#include "row.h"

/* For a draw from more tokens than this, finding the k-th best is the faster way. */
enum { LONGEST_WORTH_LISTING = LANES > 4 ? 8 * LANES : 50 };
enum { TAKEN = INT32_MIN }; /* below every key */

typedef struct {
  int32_t *keys, *tokens;
} entries;

/* Move the best `count` entries to `best`, by finding the best one that many times. */
static void take_best(entries from, int32_t length, int32_t count, entries best) {
  ints last = splat(-1);
  for (int32_t rank = 0; rank < count; rank++) {
    ints most[4] = {splat(TAKEN), splat(TAKEN), splat(TAKEN), splat(TAKEN)}, earliest[4] = {0};
    for (int32_t at = 0; at < length; at += 4 * LANES) {
#pragma GCC unroll 4
      for (int i = 0; i < 4; i++) {
        int32_t *key = from.keys + at + i * LANES;
        ints left = pick(load(from.tokens + at + i * LANES) == last, splat(TAKEN), load(key));
        store(key, left);
        most[i] = larger(most[i], left);
      }
    }
    ints top = lane_max(larger(larger(most[0], most[1]), larger(most[2], most[3])));
    for (int32_t at = length - 4 * LANES; at >= 0; at -= 4 * LANES) {
#pragma GCC unroll 4
      for (int i = 0; i < 4; i++) {
        ints lead = load(from.tokens + at + i * LANES) ^ INT32_MAX;
        earliest[i] = larger(earliest[i], lead & (load(from.keys + at + i * LANES) == top));
      }
    }
    last = lane_max(larger(larger(earliest[0], earliest[1]), larger(earliest[2], earliest[3])));
    last ^= INT32_MAX;
    best.keys[rank] = top[0];
    best.tokens[rank] = last[0];
  }
}

INLINE void put(entries to, int32_t at, ints keys, ints tokens) {
  store(to.keys + at, keys);
  store(to.tokens + at, tokens);
}

INLINE ints key_of(ints logit) { return sortable((words){logit, splat(0)}, FLOAT32).high; }

/* Store each column's best token. Returns a mask of the lanes that met a NaN. */
static ints best_of_columns(const row *r, entries out) {
  ints not_a_number = {0};
  for (int32_t block = 0; block < r->blocks; block++) {
    const float *from = block_of(r, block);
    floats most = (floats)minus_infinity(FLOAT32).high;
    ints offset = {0};
#pragma GCC unroll 8
    for (int32_t at = 0; at < BLOCK; at += 2 * LANES) {
      floats x = (floats)load(from + at), y = (floats)load(from + at + LANES);
      offset = pick(x > most, splat(at), offset);
      most = larger_float(x, most);
      offset = pick(y > most, splat(at + LANES), offset);
      most = larger_float(y, most);
      not_a_number |= either_nan(x, y);
    }
    put(out, block * LANES, key_of((ints)most), offset + lane_numbers() + block * BLOCK);
  }
  return not_a_number;
}

/* `scratch` has room for the row's whole blocks. Returns nonzero if the row is invalid. */
static int32_t shortlist(const row *r, int32_t vocabulary, int32_t count, entries scratch,
                         top_p_entry *out) {
  int32_t keys[MAX_SHORTLIST], tokens[MAX_SHORTLIST] = {0}, columns = r->blocks * LANES;
  int32_t invalid = lane_sum(best_of_columns(r, scratch)), length = columns;
  for (; length % (4 * LANES); length += LANES) put(scratch, length, splat(TAKEN), splat(0));
  int32_t chosen = count < columns ? count : columns;
  take_best(scratch, length, chosen, (entries){keys, tokens});

  length = 0;
  for (int32_t slot = 0; slot < chosen; slot += LANES, length += BLOCK) {
    ints token = load(tokens + slot), used = lane_numbers() + slot < chosen;
    ints lane = token & (LANES - 1), top_of_column = (token & -BLOCK) + lane;
    copy_columns(r, (ints)((uints)token / BLOCK), lane, scratch.keys + length);
    for (int32_t at = 0; at < BLOCK; at += LANES) {
      ints key = key_of(load(scratch.keys + length + at));
      put(scratch, length + at, pick(used, key, splat(TAKEN)), top_of_column + at);
    }
  }
  take_best(scratch, length, count, (entries){keys, tokens});

  for (int32_t rank = 0; rank < count; rank++) {
    /* Only NaN ranks after the -inf that fills up the last block. */
    int32_t token = ct_pick(ct_less(tokens[rank], vocabulary), tokens[rank], 0);
    ints logit = unsortable((words){splat(keys[rank]), splat(0)}).high;
    out[rank] = (top_p_entry){token, ((floats)logit)[0]};
  }
  return invalid | ~ct_less(keys[0], INFINITE32) | ~ct_less(-INFINITE32, keys[0]);
}
