/* The kernel for the x86 features in TARGET, with no need for a compiler flag on the file. */
#include <immintrin.h>
#include <math.h>
#include <string.h>

#define PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define USE(features) PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#else
#define USE(features) PRAGMA(GCC target(features))
#endif

USE(TARGET)
#include "../kernel.h"
#if defined(__clang__)
#pragma clang attribute pop
#endif
