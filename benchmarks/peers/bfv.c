// The inner loops of both SEAL baselines, around SEAL's own number-theoretic transform (NTT).
//
// A polynomial is `degree` residues for each prime, and a ciphertext (c0, c1) is two polynomials.
// Both stay in NTT form wherever they can. A factor is also in Montgomery form, so that `reduce`
// gives its plain product with anything else. Random words come from the caller.

#include <assert.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef uint64_t word;
typedef unsigned __int128 wide;

// From seal/util/ntt.h, by their linker names, since TenSEAL ships no headers. The forward
// transform leaves residues below 4p, and the inverse below p.
void forward_ntt(word* residues, const void* tables) __asm__(
    "_ZN4seal4util26ntt_negacyclic_harvey_lazyENS0_7PtrIterIPmEERKNS0_9NTTTablesE");
void inverse_ntt(word* residues, const void* tables) __asm__(
    "_ZN4seal4util29inverse_ntt_negacyclic_harveyENS0_7PtrIterIPmEERKNS0_9NTTTablesE");

// bfv.py has the same constants and structures.
enum { MAX_DEGREE = 4096, SPARE_WORDS = 16, TILE = 64 };

typedef struct {
  word value;
  word bits;
  word inverse;  // modulo 2**64
  word radix;    // the factor 2**64, which turns a residue into a factor
  word delta;    // the factor q / t, rounded down
  const void* tables;
} Prime;

typedef struct {
  size_t degree, prime_count;
  Prime primes[2];
  word plain_bits;              // t is 2 to this power
  word remainder;               // q modulo t
  word switcher;                // the factor 1 / (the second prime), modulo the first
  size_t rows, inner, columns;  // of a block
  const word* secret;           // a factor
} Ring;

// x - y modulo p, for x below p and y at most p.
static word subtract(word x, word y, Prime p) { return x - y + (p.value & -(word)(x < y)); }

static word add(word x, word y, Prime p) { return subtract(x, p.value - y, p); }

// x modulo p, for x below 4p.
static word settled(word x, Prime p) {
  x -= 2 * p.value & -(word)(x >= 2 * p.value);
  return x - (p.value & -(word)(x >= p.value));
}

// x / 2**64 modulo p, for x below 2**64·p.
static word reduce(wide x, Prime p) {
  word quotient = (word)x * p.inverse;
  return subtract((word)(x >> 64), (word)((wide)quotient * p.value >> 64), p);
}

static word times(word x, word factor, Prime p) { return reduce((wide)x * factor, p); }

// For x between -p and p.
static word residue(int64_t x, Prime p) { return (word)x + (p.value & (word)(x >> 63)); }

// SEAL's own distribution: the heads in 21 tosses, less those in 21 more.
static int64_t small_noise(word random) {
  const word tosses = (1 << 21) - 1;
  return __builtin_popcountll(random & tosses) - __builtin_popcountll(random >> 21 & tosses);
}

// Uniform residues, by rejection. Takes count + SPARE_WORDS random words.
static void uniform(const word* random, word* out, size_t count, Prime p) {
  const word mask = ((word)1 << p.bits) - 1;
  size_t found = 0;
  for (size_t i = 0; found < count && i < count + SPARE_WORDS; i++) {
    out[found] = random[i] & mask;
    found += out[found] < p.value;
  }
  assert(found == count);
}

// A residue travels as the fewest whole bytes, lowest first. Both return the end of those bytes.
static char* write_residues(const word* residues, size_t count, Prime p, char* out) {
  const size_t width = (p.bits + 7) / 8;
  for (size_t i = 0; i + 1 < count; i++) memcpy(out + i * width, residues + i, sizeof(word));
  memcpy(out + (count - 1) * width, residues + count - 1, width);
  return out + count * width;
}

static const char* read_residues(const char* in, size_t count, Prime p, word* residues) {
  const size_t width = (p.bits + 7) / 8;
  const word mask = ((word)1 << p.bits) - 1;
  for (size_t i = 0; i + 1 < count; i++) {
    memcpy(residues + i, in + i * width, sizeof(word));
    residues[i] &= mask;
  }
  residues[count - 1] = 0;
  memcpy(residues + count - 1, in + (count - 1) * width, width);
  return in + count * width;
}

// Turns `count` polynomials in NTT form into factors.
void to_factors(const Ring* ring, word* polynomials, size_t count) {
  const size_t n = ring->degree;
  for (size_t row = 0; row < count * ring->prime_count; row++) {
    const Prime p = ring->primes[row % ring->prime_count];
    word* residues = polynomials + row * n;
    for (size_t i = 0; i < n; i++) residues[i] = times(residues[i], p.radix, p);
  }
}

// The NTT form of a polynomial with small coefficients.
void transform(const Ring* ring, const int64_t* coefficients, word* out) {
  const size_t n = ring->degree;
  for (size_t index = 0; index < ring->prime_count; index++, out += n) {
    const Prime p = ring->primes[index];
    for (size_t i = 0; i < n; i++) out[i] = residue(coefficients[i], p);
    forward_ntt(out, p.tables);
  }
}

// Writes c0 = m·q/t + noise - c1·s for a block of inputs, column by column. c1 is not sent, since
// the server draws it from the same `seeded` words. Takes `degree` words of `random`.
void encrypt_block(const Ring* ring, const int64_t* block, const word* seeded, const word* random,
                   char* out) {
  const size_t n = ring->degree, inner = ring->inner, spacing = ring->rows * inner;
  const word t = (word)1 << ring->plain_bits;
  word c0[MAX_DEGREE], c1[MAX_DEGREE];
  for (size_t index = 0; index < ring->prime_count; index++) {
    const Prime p = ring->primes[index];
    for (size_t i = 0; i < n; i++) c0[i] = residue(small_noise(random[i]), p);
    for (size_t column = 0; column < ring->columns; column++) {
      for (size_t j = 0; j < inner; j++) {
        word m = (word)block[column * inner + j] & (t - 1);
        word rounding = (m * ring->remainder + t / 2) >> ring->plain_bits;
        word* coefficient = c0 + column * spacing + j;
        *coefficient = add(*coefficient, add(times(m, p.delta, p), rounding, p), p);
      }
    }
    forward_ntt(c0, p.tables);
    uniform(seeded + index * (n + SPARE_WORDS), c1, n, p);
    const word* secret = ring->secret + index * n;
    for (size_t i = 0; i < n; i++) {
      c0[i] = subtract(settled(c0[i], p), times(c1[i], secret[i], p), p);
    }
    out = write_residues(c0, n, p, out);
  }
}

void receive_block(const Ring* ring, const char* in, const word* seeded, word* cipher) {
  const size_t n = ring->degree;
  word *c0 = cipher, *c1 = cipher + ring->prime_count * n;
  for (size_t index = 0; index < ring->prime_count; index++) {
    in = read_residues(in, n, ring->primes[index], c0 + index * n);
    uniform(seeded + index * (n + SPARE_WORDS), c1 + index * n, n, ring->primes[index]);
  }
}

// out[group][band] is the sum over d of ciphers[group][d] times the factor of (band, d).
//
// Each sum is taken in 128 bits and reduced once, so depth·p must be below 2**64. The work goes
// by tiles of residues, and `factors` is indexed by tile, band, residue and d, so that it is read
// once and in order, and the operands of a sum lie side by side.
void inner_products(const Ring* ring, const word* ciphers, const word* factors, word* out,
                    size_t groups, size_t bands, size_t depth) {
  const size_t size = ring->prime_count * ring->degree;
  word(*tile)[depth][2] = malloc(TILE * sizeof(*tile));
  assert(tile);
  for (size_t start = 0; start < size; start += TILE) {
    const Prime p = ring->primes[start / ring->degree];
    for (size_t group = 0; group < groups; group++) {
      for (size_t d = 0; d < depth; d++) {
        const word* cipher = ciphers + (group * depth + d) * 2 * size + start;
        for (size_t i = 0; i < TILE; i++) {
          tile[i][d][0] = cipher[i];
          tile[i][d][1] = cipher[size + i];
        }
      }
      const word* factor = factors + start * bands * depth;
      for (size_t band = 0; band < bands; band++) {
        word* result = out + (group * bands + band) * 2 * size + start;
        for (size_t i = 0; i < TILE; i++, factor += depth) {
          wide sum0 = 0, sum1 = 0;
#pragma GCC unroll 4
          for (size_t d = 0; d < depth; d++) {
            sum0 += (wide)factor[d] * tile[i][d][0];
            sum1 += (wide)factor[d] * tile[i][d][1];
          }
          result[i] = reduce(sum0, p);
          result[size + i] = reduce(sum1, p);
        }
      }
    }
  }
  free(tile);
}

// The signed value of a coefficient of c0 + c1·s.
static int64_t decode(const Ring* ring, word phase) {
  const word t = (word)1 << ring->plain_bits;
  word m = (word)((double)phase * ((double)t / (double)ring->primes[0].value) + 0.5);
  return (int64_t)((m + t / 2) & (t - 1)) - (int64_t)(t / 2);
}

// Packed SEAL has one prime, and its reply is the product as it stands.
void write_packed_reply(const Ring* ring, const word* cipher, char* out) {
  write_residues(cipher, 2 * ring->degree, ring->primes[0], out);
}

void decrypt_packed_reply(const Ring* ring, const char* in, int64_t* outputs) {
  const size_t n = ring->degree;
  const Prime p = ring->primes[0];
  word c0[MAX_DEGREE], c1[MAX_DEGREE];
  read_residues(read_residues(in, n, p, c0), n, p, c1);
  for (size_t i = 0; i < n; i++) c0[i] = add(c0[i], times(c1[i], ring->secret[i], p), p);
  inverse_ntt(c0, p.tables);
  for (size_t i = 0; i < ring->rows * ring->columns; i++) {
    outputs[i] = decode(ring, c0[(i + 1) * ring->inner - 1]);
  }
}

// What to add to a coefficient to make it a multiple of the second prime, given its residue by
// that. The result is modulo the first prime, though not reduced.
static word rounding_step(const Ring* ring, word dropped) {
  const word first = ring->primes[0].value, second = ring->primes[1].value;
  const word zero = first << (ring->primes[1].bits - ring->primes[0].bits + 1);
  return zero - dropped + (dropped > second / 2 ? second : 0);
}

// The four steps of sound_seal.py, which overwrite `cipher`. `public_key` is two factors, and
// `random` has `degree` words for u, as many for c1's noise, and one for each output's flood.
void write_sound_reply(const Ring* ring, word* cipher, const word* public_key, const word* random,
                       char* out) {
  const size_t n = ring->degree, outputs = ring->rows * ring->columns;
  const Prime kept = ring->primes[0], dropped = ring->primes[1];
  const word *noise = random + n, *flood = random + 2 * n;
  word *c0 = cipher, *c1 = cipher + 2 * n, scratch[MAX_DEGREE];

  for (size_t index = 0; index < 2; index++) {
    const Prime p = ring->primes[index];
    for (size_t i = 0; i < n; i++) {
      scratch[i] = residue((int64_t)((wide)random[i] * 3 >> 64) - 1, p);
    }
    forward_ntt(scratch, p.tables);
    for (size_t i = 0, at = index * n; i < n; i++, at++) {
      c0[at] = add(c0[at], times(scratch[i], public_key[at], p), p);
      c1[at] = add(c1[at], times(scratch[i], public_key[2 * n + at], p), p);
    }
  }

  // c1 stays in NTT form by the prime that is kept, which spares the client a transform.
  inverse_ntt(c1 + n, dropped.tables);
  for (size_t i = 0; i < n; i++) {
    int64_t e = small_noise(noise[i]);
    word step = rounding_step(ring, add(c1[n + i], residue(e, dropped), dropped));
    scratch[i] = times(step + (word)e, ring->switcher, kept);
  }
  forward_ntt(scratch, kept.tables);
  for (size_t i = 0; i < n; i++) {
    scratch[i] = add(settled(scratch[i], kept), times(c1[i], ring->switcher, kept), kept);
  }
  out = write_residues(scratch, n, kept, out);

  inverse_ntt(c0, kept.tables);
  inverse_ntt(c0 + n, dropped.tables);
  for (size_t i = 0; i < outputs; i++) {
    size_t at = (i + 1) * ring->inner - 1;
    int64_t f = (int64_t)flood[i];
    word low = c0[at] + residue(f % (int64_t)kept.value, kept);
    word high = add(c0[n + at], residue(f % (int64_t)dropped.value, dropped), dropped);
    scratch[i] = times(low + rounding_step(ring, high), ring->switcher, kept);
  }
  write_residues(scratch, outputs, kept, out);
}

void decrypt_sound_reply(const Ring* ring, const char* in, int64_t* outputs) {
  const size_t n = ring->degree, count = ring->rows * ring->columns;
  const Prime p = ring->primes[0];
  word c0[MAX_DEGREE], c1[MAX_DEGREE];
  read_residues(read_residues(in, n, p, c1), count, p, c0);
  for (size_t i = 0; i < n; i++) c1[i] = times(c1[i], ring->secret[i], p);
  inverse_ntt(c1, p.tables);
  for (size_t i = 0; i < count; i++) {
    outputs[i] = decode(ring, add(c0[i], c1[(i + 1) * ring->inner - 1], p));
  }
}
