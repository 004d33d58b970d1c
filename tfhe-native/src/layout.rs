//! The parameter set, and how keys and ciphertexts lie in bytes: little-endian words whose number
//! the parameters fix, so that no length is ever read from the data.

use tfhe::core_crypto::commons::math::random::{CompressionSeed, Seed};
use tfhe::core_crypto::prelude::*;
use tfhe::shortint::ClassicPBSParameters;
use tfhe::shortint::parameters::v1_6::V1_6_PARAM_MESSAGE_1_CARRY_3_KS_PBS_GAUSSIAN_2M128;

pub const PARAMETERS: ClassicPBSParameters = V1_6_PARAM_MESSAGE_1_CARRY_3_KS_PBS_GAUSSIAN_2M128;

/// Messages are residues modulo 32: the set's four bits, and its padding bit as the fifth.
pub const MESSAGES: usize = 32;
pub const DELTA: u64 = 1 << (u64::BITS - MESSAGES.ilog2());

pub const GLWE_SIZE: GlweSize = GlweSize(PARAMETERS.glwe_dimension.0 + 1);
/// Ciphertexts are under the large key. The small one is used only inside a bootstrap.
pub const LARGE: usize = PARAMETERS.glwe_dimension.0 * PARAMETERS.polynomial_size.0;
pub const SMALL: usize = PARAMETERS.lwe_dimension.0;

pub const KEYSWITCH_WORDS: usize = LARGE * PARAMETERS.ks_level.0;
pub const BOOTSTRAP_WORDS: usize =
    SMALL * PARAMETERS.pbs_level.0 * GLWE_SIZE.0 * PARAMETERS.polynomial_size.0;

const SEED_BYTES: usize = 16;
pub const KEYSWITCH_BYTES: usize = SEED_BYTES + 8 * KEYSWITCH_WORDS;
pub const EVALUATION_KEY_BYTES: usize = KEYSWITCH_BYTES + SEED_BYTES + 8 * BOOTSTRAP_WORDS;
pub const CIPHERTEXT_BYTES: usize = 8 * (LARGE + 1);
pub const SECRET_KEY_BYTES: usize = LARGE + SMALL;

/// Why an argument was refused.
pub struct Invalid(pub String);

pub fn check_length(what: &str, bytes: &[u8], expected: usize) -> Result<(), Invalid> {
    match bytes.len() {
        length if length == expected => Ok(()),
        length => Err(Invalid(format!(
            "{what} has {length} bytes, not {expected}"
        ))),
    }
}

pub fn encode(message: i64) -> u64 {
    DELTA.wrapping_mul(message as u64)
}

fn read_words(bytes: &[u8]) -> Vec<u64> {
    bytes
        .as_chunks()
        .0
        .iter()
        .map(|word| u64::from_le_bytes(*word))
        .collect()
}

pub fn write_words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

pub fn read_ciphertext(bytes: &[u8]) -> Result<LweCiphertextOwned<u64>, Invalid> {
    check_length("a ciphertext", bytes, CIPHERTEXT_BYTES)?;
    Ok(LweCiphertext::from_container(
        read_words(bytes),
        PARAMETERS.ciphertext_modulus,
    ))
}

/// The seeded form: the public seed that all masks come from, then the bodies.
pub fn write_seeded(seed: Seed, bodies: &[u64]) -> Vec<u8> {
    [&seed.0.to_le_bytes()[..], &write_words(bodies)].concat()
}

pub fn read_seeded(bytes: &[u8]) -> Result<(CompressionSeed, Vec<u64>), Invalid> {
    match bytes.split_first_chunk::<SEED_BYTES>() {
        Some((seed, bodies)) if bodies.len() % 8 == 0 => {
            Ok((Seed(u128::from_le_bytes(*seed)).into(), read_words(bodies)))
        }
        _ => Err(Invalid(format!(
            "{} bytes are not a seed and whole words",
            bytes.len()
        ))),
    }
}

pub fn seeded_list(seed: CompressionSeed, bodies: Vec<u64>) -> SeededLweCiphertextListOwned<u64> {
    let modulus = PARAMETERS.ciphertext_modulus;
    SeededLweCiphertextList::from_container(bodies, LweSize(LARGE + 1), seed, modulus)
}

pub fn seeded_keyswitch_key(
    seed: CompressionSeed,
    bodies: Vec<u64>,
) -> SeededLweKeyswitchKeyOwned<u64> {
    SeededLweKeyswitchKey::from_container(
        bodies,
        PARAMETERS.ks_base_log,
        PARAMETERS.ks_level,
        LweSize(SMALL + 1),
        seed,
        PARAMETERS.ciphertext_modulus,
    )
}

pub fn seeded_bootstrap_key(
    seed: CompressionSeed,
    bodies: Vec<u64>,
) -> SeededLweBootstrapKeyOwned<u64> {
    SeededLweBootstrapKey::from_container(
        bodies,
        GLWE_SIZE,
        PARAMETERS.polynomial_size,
        PARAMETERS.pbs_base_log,
        PARAMETERS.pbs_level,
        seed,
        PARAMETERS.ciphertext_modulus,
    )
}

/// Whole ciphertexts from the seeded form.
pub fn expand(seeded: &[u8]) -> Result<Vec<Vec<u8>>, Invalid> {
    let (seed, bodies) = read_seeded(seeded)?;
    if bodies.is_empty() {
        return Ok(Vec::new());
    }
    let list = seeded_list(seed, bodies).decompress_into_lwe_ciphertext_list();
    Ok(list
        .iter()
        .map(|ciphertext| write_words(ciphertext.as_ref()))
        .collect())
}
