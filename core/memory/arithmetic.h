// Arithmetic on which the host and a GPU must agree to the bit. The host compiles this text, and the GPU's
// compiler is given it as a string, so it uses no headers. Neither compiler may fuse a multiply and an add.
#pragma once

#define VICEROY_FACTOR 0x85EBCA6Bu

// NOLINTBEGIN(bugprone-macro-parentheses)
#define VICEROY_ARITHMETIC(qualifiers)                                                                \
  qualifiers unsigned salt_at(unsigned index) { return (index + 1u) * 0x9E3779B9u; }                  \
  qualifiers unsigned factor_at(unsigned index) {                                                     \
    return ((salt_at(index) ^ (salt_at(index) >> 15)) * VICEROY_FACTOR) | 1u;                         \
  }                                                                                                   \
  qualifiers unsigned long long checksum_term(unsigned word, unsigned index) {                        \
    return static_cast<unsigned long long>(word ^ salt_at(index)) * factor_at(index);                 \
  }                                                                                                   \
  /* To nearest, ties to even. A NaN must not carry over into the sign. */                            \
  qualifiers unsigned short round_to_bfloat16(unsigned bits) {                                        \
    const unsigned rounded = (bits + 0x7FFFu + ((bits >> 16) & 1u)) >> 16;                            \
    return static_cast<unsigned short>((bits & 0x7FFFFFFFu) > 0x7F800000u ? 0x7FC0u : rounded);       \
  }                                                                                                   \
  /* A denormal scale is coarse enough for the quotient to pass 127. The large constant rounds it. */ \
  qualifiers signed char quantise(float value, float scale) {                                         \
    const float quotient = scale > 0.0f ? value / scale : 0.0f;                                       \
    const int rounded = static_cast<int>((quotient + 12582912.0f) - 12582912.0f);                     \
    return static_cast<signed char>(rounded > 127 ? 127 : rounded < -127 ? -127 : rounded);           \
  }
// NOLINTEND(bugprone-macro-parentheses)
